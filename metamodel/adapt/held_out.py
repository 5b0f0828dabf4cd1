"""The one test of whether a model is better than another: its error over many steps, on rows that it has not seen."""

from math import ceil, log

import torch
from torch import Tensor

from ..data.history import Layout
from ..data.logs import Transitions
from ..model.domain import Domain
from ..model.world import Ensemble

CLEARLY = 0.05  # the share by which an error must be lower
BLOCK, LONGEST = 64, 4096  # steps of a free run, and of one with history, where a drift can be slow to show


def is_better(error: Tensor | float, other: Tensor | float, rows: float = torch.inf) -> Tensor:
    """By `CLEARLY`, or by as much as chance could give on so few `rows`."""
    return torch.as_tensor(error < (1 - max(CLEARLY, (rows + 1) ** -0.5)) * other)


def blocks_of(count: int, folds: int, layout: Layout) -> Tensor:
    """[folds, blocks, steps] row numbers. Neighbouring steps are too alike to check each other, so whole blocks are
    dealt to the folds in turn. The first few rows may be in none."""
    blocks = -(-count // (folds * (LONGEST if layout.history else BLOCK)))
    steps = count // (folds * blocks)
    return torch.arange(count - folds * blocks * steps, count).view(blocks, folds, steps).transpose(0, 1)


def runs_better(errors: Tensor, others: Tensor, rows: float = torch.inf) -> Tensor:
    """Of errors [..., horizons]: clearly lower over all horizons alike, and not clearly higher at the longest."""
    return is_better(overall(errors), overall(others), rows) & ~is_better(others[..., -1], errors[..., -1])


def overall(errors: Tensor, axis: int = -1) -> Tensor:
    """The geometric mean, in which small errors count as much as large ones."""
    return (errors + 1e-6).log().mean(axis).exp()


def error_of_no_change(domain: Domain, rows: Transitions) -> Tensor:
    """[tasks] like `free_run_errors` at its longest horizon, if the first readings were predicted throughout."""
    return overall((domain.observed(rows.next_obs - rows.obs[:, :, :1]).abs() / domain.change.std).mean((1, 2)))


def free_run_errors(ensemble: Ensemble, rows: Transitions) -> Tensor:
    """[tasks, horizons] on rows [tasks, blocks, steps] in time order. The model runs on from its own predictions, and
    is put right after every step, every 8, every 64, and so on up to never."""
    domain, (tasks, blocks, steps) = ensemble.domain, rows.reward.shape
    horizons, given = 8 ** torch.arange(max(2, ceil(log(steps, 8))) + 1), domain.layout
    is_due = torch.arange(steps) % horizons[:, None, None] == 0
    restarts = is_due.to(rows.obs.device) | domain.observed(rows.obs != rows.next_obs.roll(1, 2)).any(-1)[:, None]
    state, errors = rows.obs[:, None, :, 0], rows.obs.new_zeros(())
    for step in range(steps):
        row = rows.rows((slice(None), None, slice(None), step))
        state = row.obs.where(restarts[..., step, None], state)
        action, exogenous = (
            x.expand(*state.shape[:-1], -1).flatten(1, 2)
            for x in (row.action, row.next_obs[..., given.observed : given.present])
        )
        state = ensemble.step(state.flatten(1, 2)[None], action[None], None, exogenous).next_obs.mean(0)
        state = state.view(tasks, len(horizons), blocks, -1)
        errors = errors + domain.observed(state - row.next_obs).abs()
    return overall((errors / steps / domain.change.std).mean(2).nan_to_num(torch.inf))
