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


def free_run_errors(ensemble: Ensemble, rows: Transitions) -> Tensor:
    """[tasks, horizons] on rows [tasks, blocks, steps] in time order. The model runs on from its own predictions, and
    is put right after every step, every 8, every 64, and so on up to never."""
    domain, layout, restarts = ensemble.domain, ensemble.domain.layout, _restarts(ensemble.domain, rows)
    given = rows.obs, rows.action, rows.next_obs[..., layout.observed : layout.present], restarts[..., None]
    columns = ((x if x.ndim == 5 else x[:, None]).expand(*restarts.shape, -1).unbind(3) for x in given)
    state, path = rows.obs[:, None, :, 0], []
    for obs, action, exogenous, is_put_right in zip(*columns, strict=True):
        state, action, exogenous = (x.flatten(1, 2) for x in (obs.where(is_put_right, state), action, exogenous))
        state = ensemble.step(state[None], action[None], None, exogenous).next_obs.mean(0).view(obs.shape)
        path.append(domain.observed(state).clone())
    return _errors(domain, torch.stack(path, 3), rows)


def errors_of_no_change(domain: Domain, rows: Transitions) -> Tensor:
    """The same of a model in which nothing ever changes."""
    restarts = _restarts(domain, rows)
    last = (restarts * torch.arange(restarts.shape[-1], device=restarts.device)).cummax(-1).values
    return _errors(domain, domain.observed(rows.obs)[:, None].take_along_dim(last[..., None], 3), rows)


def _restarts(domain: Domain, rows: Transitions) -> Tensor:
    """[tasks, horizons, blocks, steps] also wherever a row does not follow on from the one before."""
    steps = rows.obs.shape[2]
    is_due = torch.arange(steps) % 8 ** torch.arange(max(2, ceil(log(steps, 8))) + 1).view(-1, 1, 1) == 0
    return is_due.to(rows.obs.device) | domain.observed(rows.obs != rows.next_obs.roll(1, 2)).any(-1)[:, None]


def _errors(domain: Domain, path: Tensor, rows: Transitions) -> Tensor:
    errors = (path - domain.observed(rows.next_obs)[:, None]).abs().mean((2, 3)) / domain.change.std
    return overall(errors.nan_to_num(torch.inf))
