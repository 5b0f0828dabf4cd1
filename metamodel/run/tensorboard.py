"""A run's learning curves as TensorBoard's event files."""

from importlib.util import find_spec
from pathlib import Path

from ..errors import MetamodelError
from ..train.rounds import History


def require_tensorboard() -> None:
    if not find_spec("tensorboard"):
        raise MetamodelError("--tensorboard needs TensorBoard: pip install 'tensorboard>=2.16'")


class Curves:
    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        for earlier in folder.glob("events.out.tfevents.*"):  # a resumed run hands over its whole history again
            earlier.unlink()
        self.writer = SummaryWriter(str(folder))
        self.written: dict[str, int] = {}

    def extend(self, stage: str, history: History) -> None:
        for entry in history[self.written.get(stage, 0) :]:
            for name, value in entry.items():
                if "step" in entry and name not in ("step", "stage"):
                    self.writer.add_scalar(f"{stage}/{name}", value, entry["step"])
        self.written[stage] = max(len(history), self.written.get(stage, 0))
        self.writer.flush()
