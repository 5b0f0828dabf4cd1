"""A run's learning curves as TensorBoard's event files."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from ..errors import MetamodelError
from ..storage import read_metrics
from .folder import METRICS_FILE, Run


def require_tensorboard() -> None:
    if not find_spec("tensorboard"):
        raise MetamodelError("--tensorboard needs TensorBoard: pip install 'tensorboard>=2.16'")


@contextmanager
def charting(run: Run) -> Iterator[None]:
    """Write the run's curves for TensorBoard too, starting with those that are stored."""
    from torch.utils.tensorboard import SummaryWriter

    for earlier in (run.folder / "tensorboard").glob("events.out.tfevents.*"):
        earlier.unlink()
    with SummaryWriter(str(run.folder / "tensorboard")) as writer:

        def chart(stage: str, metrics: Mapping[str, Any]) -> None:
            for name in metrics.keys() - {"step", "stage"} if "step" in metrics else ():
                writer.add_scalar(f"{stage}/{name}", metrics[name], metrics["step"])
            writer.flush()

        for entry in read_metrics(run.folder / METRICS_FILE):
            chart(entry["stage"], entry)
        run.listeners.append(chart)
        yield
