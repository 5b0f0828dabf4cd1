"""The one test of whether a model is better than another: its error over many steps, on rows that it has not seen."""

import torch
from torch import Tensor

from ..data.logs import Transitions
from ..model.world import Ensemble

CLEARLY = 0.05  # the share by which an error must be lower
HORIZONS = (1, 8, 64)  # steps


def is_better(error: Tensor | float, other: Tensor | float, rows: float = torch.inf) -> Tensor:
    """By `CLEARLY`, or by as much as chance could give on so few `rows`."""
    return torch.as_tensor(error < (1 - max(CLEARLY, (rows + 1) ** -0.5)) * other)


def blocks_of(count: int, folds: int) -> Tensor:
    """[folds, blocks, steps] row numbers. Neighbouring steps are too alike to check each other, so whole blocks are
    dealt to the folds in turn. The first few rows may be in none."""
    blocks = -(-count // (folds * HORIZONS[-1]))
    steps = count // (folds * blocks)
    return torch.arange(count - folds * blocks * steps, count).view(blocks, folds, steps).transpose(0, 1)


def free_run_errors(ensemble: Ensemble, rows: Transitions) -> Tensor:
    """[tasks] on rows [tasks, blocks, steps] in time order. The model runs on from its own predictions, and is put
    right once in each of `HORIZONS`. The result is a geometric mean, so that every horizon and column counts alike."""
    domain, (tasks, blocks, steps) = ensemble.domain, rows.reward.shape
    rows, given = Transitions(*(torch.cat([x] * len(HORIZONS), 1) for x in rows)), domain.layout
    is_due = torch.arange(steps) % torch.tensor(HORIZONS).repeat_interleave(blocks)[:, None] == 0
    restarts = is_due.to(rows.obs.device) | domain.observed(rows.obs != rows.next_obs.roll(1, 2)).any(-1)
    exogenous, state, path = rows.obs[..., given.observed : given.present].roll(-1, 2), rows.obs[:, :, 0], []
    for step in range(steps):
        state = rows.obs[:, :, step].where(restarts[:, :, step, None], state)
        state = ensemble.step(state[None], rows.action[None, :, :, step], None, exogenous[:, :, step]).next_obs.mean(0)
        path.append(state)
    errors = (domain.observed(torch.stack(path, 2) - rows.next_obs) / domain.change.std).abs().nan_to_num(torch.inf)
    return (errors.view(tasks, len(HORIZONS), blocks * steps, -1).mean(2) + 1e-6).log().mean((1, 2)).exp()
