"""Fit a `Residual`: ridge regression on what the ensemble, set to a task, still gets wrong in its context.

Each column of the state has a few candidates: no correction; and ridges of several strengths on the inputs alone, or
on all features, each with the share of the linear model that suits it. They are averaged by how well they predict
blocks of the context that they were not fitted to. Neighbouring steps are too alike to check each other, which is
also why the marginal likelihood would choose too weak a ridge.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.logs import Transitions
from ..model.domain import Domain
from ..model.residual import Region, Residual
from .work import CALL_ROWS, Work

MIN_ROWS = 12
FOLDS, FEWEST_FOLDS, SHORT_BLOCK, LONG_BLOCK = 8, 4, 12, 40  # blocks of rows are dealt to the folds in turn
RIDGES = (1e3, 1e2, 1e1, 1.0, 1e-1, 1e-2, 1e-3)  # with features of unit length
WAVES, WAVENUMBER = 64, 3.5  # radians across the region's radius
COVERED = 0.95  # of the rows lie where the gate is fully open
ODDS = 3.0  # nats by which no correction leads before any row is seen
OUTLIER = 25.0  # times the median squared error, beyond which a row counts less
Z_90 = 1.6449


def linear_model(domain: Domain, rows: Transitions) -> Tensor:
    """[inputs + 1, obs] least squares for the standardised change of state."""
    x = F.pad(domain.inputs(rows.obs, rows.action), (0, 1), value=1.0).double()
    gram = x.T @ x + 1e-4 * len(x) * torch.eye(x.shape[1]).to(x)
    return torch.linalg.solve(gram, x.T @ domain.change.clipped(rows.next_obs - rows.obs).double()).float()


def fit_residual(
    x: Tensor, mean: Tensor, error: Tensor, variance: Tensor, linear: Tensor
) -> Work[tuple[Residual, Tensor]]:
    """From the ensemble's inputs, mean, error and predicted variance, each [rows, dim]. Also the held-out errors."""
    region, count, inputs = _region(x), len(x), len(linear)
    scale = _row_weights(error, variance).sqrt()[:, None]
    phi = region.locate(x)[1]
    targets = scale * torch.cat([error, phi[:, :inputs] @ linear - mean], dim=-1)
    phi = scale * phi
    yield 2 * CALL_ROWS + count // 10

    # Each candidate's prior variance of each feature's weight.
    is_input = torch.arange(phi.shape[1], device=x.device) < inputs
    sizes = phi.square().mean(0)
    sets = torch.stack(
        [is_input / sizes[:inputs].sum(), 0.5 / torch.where(is_input, sizes[:inputs].sum(), sizes[inputs:].sum())]
    )
    gram, moments = (phi.T @ phi).double(), (phi.T @ targets).double()
    block = min(LONG_BLOCK, max(count // FOLDS, min(SHORT_BLOCK, count // FEWEST_FOLDS)))
    fold = (torch.arange(count, device=x.device) // block).clamp(max=count // block - 1) % FOLDS
    held_out = targets.repeat(1 + len(sets) * len(RIDGES), 1, 1)
    for each in fold.unique():
        own, theirs = phi[fold == each], targets[fold == each]
        inverses = _inverses(gram - own.T @ own, sets)
        held_out[1:, fold == each] -= own @ (inverses @ (moments - own.T @ theirs)).float()
        yield 2 * CALL_ROWS + count // 10

    # [candidates, rows, obs], the first being no ridge. `share` is least squares, held back by a prior at 0.
    wrong, gap = held_out.chunk(2, dim=-1)
    blocks = count / block
    share = ((wrong * gap).mean(1) / (gap.square().mean(1) + wrong.square().mean(1) / blocks + 1e-12)).clamp(0, 1)
    share[0] = 0
    wrong = wrong - share[:, None] * gap
    noise = wrong.square().mean(1) + 1e-12
    evidence = -blocks * noise.log()
    evidence[0] += ODDS
    trust = evidence.softmax(0)
    yield 2 * CALL_ROWS + count // 10

    inverses = _inverses(gram, sets)
    of_error, of_gap = (inverses @ moments).float().chunk(2, dim=-1)
    weights = (trust[1:, None] * (of_error - share[1:, None] * of_gap)).sum(0)
    share = (trust * share).sum(0, keepdim=True)
    weights[:inputs] += share * linear
    left = (trust[:, None] * wrong).sum(0) / scale
    scores = left / variance.sqrt()
    return Residual(
        *region,
        weights=weights,
        share=share,
        covariance=(trust[1:].mean(1)[:, None, None] * inverses.float()).sum(0),
        noise=(trust[1:] * noise[1:]).sum(0, keepdim=True),
        missed=(error - left).square().mean(0, keepdim=True),
        widening=2 * (scores.abs().quantile(0.9, 0, keepdim=True) / Z_90).clamp(0.1, 1e3).log() * blocks / (blocks + 3),
        persistence=_persistence(scores),
    ), left


def _inverses(gram: Tensor, sets: Tensor) -> Tensor:
    """[sets * ridges, features, features] (gram + ridge / prior variance)^-1."""
    roots = sets.double().sqrt()
    eigenvalues, axes = torch.linalg.eigh(roots[:, :, None] * gram * roots[:, None])
    axes, shrink = (
        (roots[:, :, None] * axes)[:, None],
        1 / (eigenvalues.clamp(min=0)[:, None] + gram.new_tensor(RIDGES)[:, None]),
    )
    return ((axes * shrink[:, :, None]) @ axes.mT).flatten(0, 1)


def _region(x: Tensor) -> Region:
    """An ellipsoid round the rows. The fewer they are, the more it has of the logs' own spread, which is 1."""
    count, size = x.shape
    centred = (x - x.mean(0)).double()
    covariance = centred.T @ centred / count + (size / count + 1e-4) * torch.eye(size).to(centred)
    whitening = torch.linalg.inv(torch.linalg.cholesky(covariance)).T
    radius = (centred @ whitening).square().sum(-1).quantile(COVERED).clamp(min=size + 3 * (2 * size) ** 0.5).sqrt()
    whitening = (whitening / radius).float()
    frequencies = torch.randn(size + 1, WAVES, generator=torch.Generator().manual_seed(0)).to(x)
    return Region(whitening, -x.mean(0, keepdim=True) @ whitening, WAVENUMBER * frequencies / 2**0.5)


def _persistence(errors: Tensor) -> Tensor:
    """[1, columns] the correlation between neighbouring rows of errors [rows, columns], from 0 to 0.95."""
    errors = errors.clamp(-3 * errors.abs().mean(0), 3 * errors.abs().mean(0))
    return ((errors[1:] * errors[:-1]).sum(0) / (errors.square().sum(0) + 1e-12)).clamp(0, 0.95)[None]


def _row_weights(error: Tensor, variance: Tensor) -> Tensor:
    """Rows that the network knows to be noisy, such as contacts, count less; and so does a glitch of a sensor."""
    expected = variance.mean(-1)
    weights = 1 / (expected + expected.mean())
    squares = error.square().mean(-1) * weights
    weights = weights / (squares / (OUTLIER * squares.median() + 1e-12)).clamp(min=1)
    return weights / weights.mean()
