"""Fit a `Residual`: ridge regression on what each member, set to a task, still gets wrong in its context.

The candidates, from the simplest: no correction; a linear model in the network's place; a linear correction; and one
that also refits the network's last layer. Each has ridges of several strengths. The simplest form whose held-out error
is about the least is kept, as the mean of its best ridge and the next stronger one.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.logs import Transitions
from ..model.linear import LinearModel
from ..model.residual import Residual, regressors
from ..model.world import Ensemble
from ..planners.networks import in_float32
from .held_out import blocks_of, free_run_errors, is_better, overall, runs_better

FOLDS, FEWEST_ROWS = 4, 12
JUDGED_BLOCKS = 4  # of each fold, at most
RIDGES = (30.0, 3.0, 0.3, 0.03, 0.003)  # with features of unit length
NOISY = 0.2  # the error of a step, in usual changes, above which the last layer goes without the two weakest
Z_90 = 1.6449


class Correction(NamedTuple):
    residual: Residual
    scores: Tensor  # [rows, obs] its held-out errors of one step, in the standard deviations that the ensemble expects
    errors: Tensor  # [horizons] of its held-out free runs
    judged: Transitions  # [folds, blocks, steps] which those went through


def fitted_residual(ensemble: Ensemble, rows: Transitions, linear: LinearModel) -> Correction:
    """For an ensemble in one task, and rows in time order. `linear` is that of the logs."""
    domain, blocks = ensemble.domain, blocks_of(rows.size, FOLDS, ensemble.domain.layout).to(rows.obs.device)
    obs, action, next_obs = (x[blocks.flatten()][None, None] for x in (rows.obs, rows.action, rows.next_obs))
    x = domain.inputs(ensemble.mirrored(obs), action, ensemble.motors)
    with in_float32():
        predicted = ensemble.dynamics.output(hidden := ensemble.dynamics.features(x))[0]
    hidden = hidden * ensemble.dynamics.net.last[0][:, None, None, :, 0].bool()  # none, if the linear model had won
    features, mean = regressors(x, hidden)[:, 0], predicted.mean[:, 0]  # [members, rows, dim]
    change = domain.target(ensemble.mirrored(next_obs - obs))[0]
    std = (predicted.log_variance.exp().mean(0) + predicted.epistemic)[0].sqrt()
    weight, inputs = _row_weights((change - mean.mean(0))[0], std), len(linear.weights)

    def fitted(used: int, targets: Tensor) -> Tensor:
        return F.pad(
            _ridges(features[..., :used], targets * domain.moving, weight), (0, 0, 0, features.shape[-1] - used)
        )

    prior = linear.weights + linear.guesses(len(mean))
    in_place = fitted(inputs, change - features[..., :inputs] @ prior)
    in_place[..., :inputs, :] += prior[:, None, None]
    forms = [0 * in_place[:, :1], in_place, fitted(inputs, change - mean), fitted(features.shape[-1], change - mean)]
    weights = torch.cat(forms, dim=1)  # [members, candidates, folds + 1, features, obs]
    count = weights.shape[1]
    form = (torch.arange(count, device=mean.device) + len(RIDGES) - 1) // len(RIDGES)
    shares = (form == 1).to(mean)

    judged = blocks[:, :: -(-blocks.shape[1] // JUDGED_BLOCKS)]
    each = weights[:, :, :FOLDS].flatten(1, 2), shares.repeat_interleave(FOLDS).view(1, -1, 1, 1)
    candidates = ensemble._replace(residual=Residual(*each, std.new_zeros(()), std.new_zeros(())))
    errors = free_run_errors(candidates, rows.rows(judged.repeat(count, 1, 1)))
    errors = overall(errors.view(count, FOLDS, -1), 1)
    is_fit = runs_better(errors, errors[0]) | (form == 0)
    # The last layer has features enough to follow noise, and would carry that beyond the context.
    is_fit[-2:] &= errors[:, 0].min() < NOISY
    kept = is_fit & ~is_better(overall(errors[is_fit]).min(), overall(errors), rows.size)
    kept &= form == form[kept].min()
    best = int(overall(errors).where(kept, torch.inf).argmin())
    kept[: max(0, best - 1)] = kept[best + 1 :] = False  # weaker ridges extrapolate worse

    weights, share = weights[:, kept].mean(1), shares[kept].mean()
    held_out = (features.unflatten(1, (FOLDS, -1)) @ weights[:, :FOLDS]).flatten(1, 2) + (1 - share) * mean
    scores = (change[0] - held_out.mean(0)) / std
    widening = 2 * (scores.abs().quantile(0.9, 0) / Z_90).clamp(0.1, 1e3).log()
    parts = (part.view(1, 1, 1, -1) for part in (share, widening, _persistence(scores)))
    # Each member leans to the fit without one fold (a jackknife), so they disagree where the context leaves W open.
    members = torch.arange(len(weights), device=weights.device)
    leaning = weights[members, members % FOLDS] - weights[:, members % FOLDS].mean(1)
    residual = Residual(weights[:, FOLDS:] + (FOLDS - 1) ** 0.5 * leaning[:, None], *parts)
    return Correction(residual, scores, overall(errors[kept], 0), rows.rows(judged))


def _ridges(features: Tensor, targets: Tensor, weight: Tensor) -> Tensor:
    """[members, ridges, folds + 1, features, obs] without each fold in turn, and then with all. Rows are by fold."""
    length = features.square().sum(-1).mean().sqrt()
    x, y = ((each * weight.sqrt()[:, None]).unflatten(1, (FOLDS, -1)).double() for each in (features / length, targets))
    gram, moments = (each.sum(1, keepdim=True) - F.pad(each, (0, 0, 0, 0, 0, 1)) for each in (x.mT @ x, x.mT @ y))
    ridges = gram.new_tensor(RIDGES).view(-1, 1, 1, 1) * torch.eye(gram.shape[-1]).to(gram)
    return torch.cholesky_solve(moments[:, None], torch.linalg.cholesky(gram[:, None] + ridges)).float() / length


def _row_weights(errors: Tensor, std: Tensor) -> Tensor:
    """Rows that the network knows to be noisy, such as contacts, count less; and so does a glitch of a sensor."""
    variance = std.square().mean(-1)
    variance = variance + variance.mean()
    squares = errors.square().mean(-1) / variance
    weights = 1 / (variance * (squares / (25 * squares.median() + 1e-12)).clamp(min=1))
    return weights / weights.mean()


def _persistence(errors: Tensor) -> Tensor:
    """[columns] the correlation between neighbouring rows of errors [rows, columns], from 0 to 0.95."""
    errors = errors.clamp(-3 * errors.abs().mean(0), 3 * errors.abs().mean(0))
    return ((errors[1:] * errors[:-1]).sum(0) / (errors.square().sum(0) + 1e-12)).clamp(0, 0.95)
