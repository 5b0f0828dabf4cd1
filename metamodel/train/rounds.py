"""The loop that every learning stage shares: a round of updates, a check, a checkpoint."""

import time
from collections.abc import Callable, Mapping, Sequence
from math import cos, isfinite, pi
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..config import Config
from ..errors import MetamodelError
from ..progress import Progress
from ..seeds import torch_rng
from ..storage import Tensors, nested, section

ROUND = 500  # updates
SAVE_INTERVAL = 5.0  # seconds

Round = Callable[[range, torch.Generator], dict[str, float]]
Checkpoint = tuple[Tensors, dict[str, Any]]
History = Sequence[Mapping[str, Any]]


class Journal(Protocol):
    """What learning and evaluation need of a run, wherever it takes place."""

    config: Config
    progress: Progress

    def save(self, stage: str, tensors: Tensors, metadata: Mapping[str, Any]) -> None: ...

    def restore(self, stage: str) -> Checkpoint:
        """What `save` last stored for the stage, or nothing."""

    def set_metrics(self, stage: str, history: History) -> None: ...


def train_in_rounds(
    run: Journal,
    stage: str,
    updates: int,
    learner: nn.Module,
    train: Round,
    optimiser: torch.optim.Optimizer | None = None,
    end: Callable[[Mapping[str, float]], int] | None = None,
    size: int | None = None,
) -> None:
    """Each round has a generator seeded by its place, so resuming needs no stored random state.

    `end` is shown each round's metrics in turn, and says after how many updates the stage may stop.
    """
    tensors, metadata = run.restore(stage)
    history: list[dict[str, float]] = metadata.get("history", [])
    if tensors:
        learner.load_state_dict(section("learner", tensors))
    if tensors and optimiser:
        _load_optimiser(optimiser, section("optimiser", tensors))
    done = int(history[-1]["step"]) if history else 0
    device = next(learner.parameters()).device
    saved = time.monotonic()
    size, ends = round_size(updates, size), end if end and run.config.level_off else lambda _: updates
    last = min([updates, *map(ends, history)])
    with run.progress.stage(stage, updates, done) as advance:
        for start in range(done, updates, size):
            if start >= last:
                break
            steps = range(start, min(start + size, updates))
            metrics = train(steps, torch_rng(run.config.seed, stage, start, device=device))
            if not all(isfinite(value) and abs(value) < 1e12 for value in metrics.values()):
                raise diverged(stage)
            history.append({"step": steps.stop, **metrics})
            last = min(last, ends(history[-1]))
            if steps.stop == last or time.monotonic() - saved > SAVE_INTERVAL:
                state = nested("learner", learner.state_dict()) | nested("optimiser", _optimiser_tensors(optimiser))
                run.save(stage, state, {"history": history})
                run.set_metrics(stage, history)
                saved = time.monotonic()
            advance(len(steps))
    if last < updates:
        run.progress.say(f"{stage}: levelled off, and stopped after {last:,} of {updates:,} updates")
    run.set_metrics(stage, history)


def round_size(updates: int, most: int | None = None) -> int:
    return min(most or ROUND, -(-updates // 4))


def cosine_schedule(step: int, updates: int, warm_up: int) -> float:
    """The factor on the learning rate."""
    return min(1, (step + 1) / warm_up) * (0.505 + 0.495 * cos(pi * step / updates))


def diverged(stage: str) -> MetamodelError:
    table = {"policy": "policy.learner", "actor-critic": "policy.learner", "encoder": "model"}.get(stage, stage)
    table = "model" if stage == "all-tasks" else table
    return MetamodelError(f"the {stage}'s loss diverged; lower {table}.learning_rate and use a new --out")


def _optimiser_tensors(optimiser: torch.optim.Optimizer | None) -> dict[str, Tensor]:
    state = optimiser.state_dict()["state"] if optimiser else {}
    return {f"{index}.{name}": value for index, values in state.items() for name, value in values.items()}


def _load_optimiser(optimiser: torch.optim.Optimizer, tensors: dict[str, Tensor]) -> None:
    state = {int(index): section(index, tensors) for index in {name.partition(".")[0] for name in tensors}}
    optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
