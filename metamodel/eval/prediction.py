"""Judge a model on logs alone: given some of a task's episodes, how well does it predict the others?

Errors are root mean squares, by column and in the column's own units.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.logs import Logs, Transitions
from ..meta_model import MetaModel
from ..model.dynamics import TaskDynamics
from .baselines import Baselines
from .quality import logged_rollout

HORIZONS = (1, 2, 6, 10, 20)
MAIN_HORIZON = 6
CONTEXT_LENGTHS = (0, 50, 200, 1000)
STRIDE = 3  # rows between starts, or more if there would be too many
# These bound the time that long logs take.
MOST_CONTEXT, MOST_STARTS, FEWEST_STARTS, DETAILED_TASKS = 20_000, 4000, 100, 6
PLOTTED_ROLLOUTS = 4


class Windows(NamedTuple):
    """Stretches of logged episodes. Past its episode's end, each repeats its last step."""

    states: Tensor  # [starts, steps, obs] of which a predictor is given the first, and the exogenous inputs of all
    actions: Tensor  # [starts, steps, action]
    true: Tensor  # [starts, steps, observed]
    lengths: Tensor  # [starts]

    @staticmethod
    def of(rows: Transitions, starts: Tensor, steps: int, observed: int) -> "Windows":
        ends = (rows.terminated | rows.truncated).nonzero()[:, 0]
        last = ends[torch.bucketize(starts, ends)]
        index = (starts[:, None] + torch.arange(steps)).minimum(last[:, None])
        return Windows(rows.obs[index], rows.action[index], rows.next_obs[index, :observed], last - starts + 1)

    def mean_at(self, horizon: int, values: Tensor) -> Tensor:
        """[starts, steps, obs] -> [obs], over the windows that reach so far."""
        return values[self.lengths >= horizon, horizon - 1].double().mean(0)

    def rms(self, horizon: int, predicted: Tensor) -> list[float]:
        return _rounded(self.mean_at(horizon, (predicted - self.true).double().square()).sqrt())


@torch.no_grad()
def score_predictions(
    model: MetaModel, tasks: Mapping[str, Transitions], advance: Callable[[int], None]
) -> dict[str, Any]:
    domain, splits = model.world.domain, {name: split_episodes(rows) for name, rows in tasks.items()}
    pooled, observed = Baselines.of(domain, model.memory), domain.layout.observed
    most = max(FEWEST_STARTS, MOST_STARTS // len(tasks))
    windows = {
        name: Windows.of(probes, _starts(probes, most), HORIZONS[-1], observed) for name, (_, probes) in splits.items()
    }
    reach = min(MAIN_HORIZON, *(int(each.lengths.max()) for each in windows.values()))
    horizon, scores = max(each for each in HORIZONS if each <= reach), {}
    stored = {key: task for task, rows in enumerate(model.memory.tasks()) for key in _row_keys(rows)}
    for name, (context, probes) in splits.items():
        estimate = model.infer(context)
        dynamics = model.dynamics([estimate])
        scores[name] = {
            "context_rows": context.size,
            "trained_on": _overlaps(tasks[name], stored, model.memory.offsets.diff().tolist()),
            "novelty_score": estimate.novelty.score,
            **_by_horizon(dynamics, pooled.predictions(context, *windows[name][:2]), windows[name]),
        }
        if len(scores) <= DETAILED_TASKS:
            by_context = _by_context(model, pooled, context, windows[name], horizon)
            scores[name]["rms_by_context"] = by_context | {str(context.size): scores[name]["rms"][str(horizon)]}
            scores[name]["rollouts"] = _plotted(dynamics, probes)
        advance(1)
    columns = list(model.config.columns.obs) or [f"observation {column}" for column in range(observed)]
    return {"columns": columns, "spread": _rounded(domain.obs.std[:observed]), "horizon": horizon, "tasks": scores}


def split_episodes(rows: Transitions) -> tuple[Transitions, Transitions]:
    """The first, third, fifth... episodes as the context, and the others to predict. A lone one is cut in two."""
    ends = rows.terminated | rows.truncated
    if ends.sum() == 1:
        ends[rows.size // 2 - 1] = True
    rows, is_context = rows._replace(truncated=ends & ~rows.terminated), (ends.cumsum(0) - ends.long()) % 2 == 0
    return rows.rows(is_context.nonzero()[:MOST_CONTEXT, 0]), rows.rows(~is_context)


def _starts(rows: Transitions, most: int) -> Tensor:
    firsts, lengths = Logs.of([rows]).episodes
    starts = ((torch.arange(rows.size) - firsts.repeat_interleave(lengths)) % STRIDE == 0).nonzero()[:, 0]
    return starts[torch.linspace(0, len(starts) - 1, min(most, len(starts)), dtype=torch.double).long()]


def _by_horizon(dynamics: TaskDynamics, baselines: Mapping[str, Tensor], windows: Windows) -> dict[str, Any]:
    path = logged_rollout(dynamics, windows.states, windows.actions)
    predicted, inside = {"model": path.mean, **baselines}, (path.low <= windows.true) & (windows.true <= path.high)
    horizons = [horizon for horizon in HORIZONS if horizon <= windows.lengths.max()]
    return {
        "starts": {str(horizon): int((windows.lengths >= horizon).sum()) for horizon in horizons},
        "rms": {str(h): {name: windows.rms(h, each) for name, each in predicted.items()} for h in horizons},
        "coverage_90": {str(horizon): _rounded(windows.mean_at(horizon, inside)) for horizon in horizons},
    }


def _by_context(model: MetaModel, pooled: Baselines, context: Transitions, windows: Windows, horizon: int) -> dict:
    """By the number of the context's first rows that are given."""
    states, actions, true = (part[:, :horizon] for part in windows[:3])
    windows, errors = Windows(states, actions, true, windows.lengths), {}
    for given in (context.rows(slice(length)) for length in CONTEXT_LENGTHS if length < context.size):
        path = logged_rollout(model.dynamics([model.infer(given)]), windows.states, windows.actions)
        predicted = {"model": path.mean, **pooled.predictions(given, *windows[:2])}
        errors[str(given.size)] = {name: windows.rms(horizon, each) for name, each in predicted.items()}
    return errors


def _plotted(dynamics: TaskDynamics, probes: Transitions) -> dict[str, list]:
    """[rollouts, steps, obs], one after another through the middle of the longest episode."""
    firsts, lengths = Logs.of([probes]).episodes
    first, length = int(firsts[lengths.argmax()]), int(lengths.max())
    steps = min(HORIZONS[-1], length)
    count = min(PLOTTED_ROLLOUTS, length // steps)
    windows = Windows.of(
        probes, first + (length - count * steps) // 2 + steps * torch.arange(count), steps, dynamics.layout.observed
    )
    path = logged_rollout(dynamics, windows.states, windows.actions)
    paths = {"true": windows.true, "mean": path.mean, "low": path.low, "high": path.high}
    return {name: _rounded(each, digits=7) for name, each in paths.items()}


def _row_keys(rows: Transitions) -> list[bytes]:
    return [row.tobytes() for row in torch.cat([rows.obs, rows.action, rows.next_obs], dim=-1).numpy()]


def _overlaps(rows: Transitions, stored: Mapping[bytes, int], sizes: list[int]) -> bool:
    """Whether these hold much of what is stored of some training task. A few rows may be alike by chance."""
    shared = Counter(stored[key] for key in stored.keys() & _row_keys(rows))
    return any(count > sizes[task] / 4 for task, count in shared.items())


def _rounded(values: Tensor, digits: int = 4) -> list:
    return np.vectorize(lambda value: float(f"{value:.{digits}g}"))(values.numpy()).tolist()
