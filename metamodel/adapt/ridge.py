"""Fit a `Residual`: ridge regression on what the ensemble, set to a task, still gets wrong in its context.

Each column of the state has a few candidates: no correction; and ridges of several strengths on the inputs alone,
on the ways in which the training tasks differ, or on all features, each with the share of the linear model that suits
it. They are averaged by how well they predict blocks of the context that they were not fitted to. Neighbouring steps
are too alike to check each other, which is also why the marginal likelihood would choose too weak a ridge.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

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
FEW_INPUTS = 8  # get twice the waves, which can then cover them closely
COVERED = 0.95  # of the rows lie where the gate is fully open
ODDS = 3.0  # nats by which no correction leads before any row is seen
OUTLIER = 25.0  # times the median squared error, beyond which a row counts less
UNLIKE = 0.05  # of the mean variance between training tasks: a new one may differ in ways that none of them does
DISTRUST = 40.0  # times the part of the network's squared error that the linear model removes
FITTED_HANDICAP = 2.0  # on its squared error once it is fitted to the context, which the network was not
BENT = 4.0  # times the residual's squared error, which a linear model of a straight context stays under
Z_90 = 1.6449


class Fleet(NamedTuple):
    """The training tasks as linear models of the standardised change of state."""

    mean: Tensor  # [inputs + 1, obs]
    spread: Tensor  # [inputs + 1, inputs + 1] a root of the covariance of the tasks' own weights
    linearity: Tensor  # [obs] 1 where they err little more than the network does on the logs, and 0 where far more

    @staticmethod
    def of(domain: Domain, tasks: Sequence[Transitions], network_error: Tensor | float = 0.0) -> "Fleet":
        """`network_error` [obs] is a mean square."""
        xs = [F.pad(domain.inputs(rows.obs, rows.action), (0, 1), value=1.0).double() for rows in tasks]
        ys = [(domain.target(rows.next_obs - rows.obs) * domain.moving).double() for rows in tasks]
        mean = _least_squares(torch.cat(xs), torch.cat(ys))
        own = [_least_squares(x, y - x @ mean, 1.0) for x, y in zip(xs, ys, strict=True)]
        left = torch.cat([y - x @ (mean + weights) for x, y, weights in zip(xs, ys, own, strict=True)])
        linearity = (4 * network_error / (left.square().mean(0).float() + 1e-12) - 1).clamp(0, 1)
        strengths, axes = torch.linalg.eigh(torch.cat(own, dim=1) @ torch.cat(own, dim=1).T)
        return Fleet(mean.float(), (axes * (strengths + UNLIKE * strengths.mean() + 1e-12).sqrt()).float(), linearity)


def _least_squares(x: Tensor, y: Tensor, ridge: float = 0.0) -> Tensor:
    return torch.linalg.solve(x.T @ x + (ridge + 1e-4 * len(x)) * torch.eye(x.shape[1]).to(x), x.T @ y)


def fit_residual(
    x: Tensor, mean: Tensor, error: Tensor, variance: Tensor, fleet: Fleet
) -> Work[tuple[Residual, Tensor]]:
    """From the ensemble's inputs, mean, error and predicted variance, each [rows, dim]. Also the held-out errors."""
    linear = fleet.mean
    region, count, inputs = _region(x), len(x), len(linear)
    scale = _row_weights(error, variance).sqrt()[:, None]
    phi = region.locate(x)[1]
    targets = scale * torch.cat([error, phi[:, :inputs] @ linear - mean], dim=-1)
    phi = scale * phi
    yield 2 * CALL_ROWS + count // 10

    # Roots of each set's prior covariance of the weights, scaled so that its features have unit length.
    is_input = (torch.arange(phi.shape[1], device=x.device) < inputs).float()
    alike = [is_input.diag(), F.pad(fleet.spread, (0, phi.shape[1] - inputs) * 2), (1 - is_input).diag()]
    on_inputs, like_fleet, on_waves = (root / (phi @ root).square().sum(1).mean().sqrt() for root in alike)
    sets = [root.double() for root in (on_inputs[:, :inputs], like_fleet[:, :inputs], (on_inputs + on_waves) / 2**0.5)]
    gram, moments = (phi.T @ phi).double(), (phi.T @ targets).double()
    block = min(LONG_BLOCK, max(count // FOLDS, min(SHORT_BLOCK, count // FEWEST_FOLDS)))
    fold = (torch.arange(count, device=x.device) // block).clamp(max=count // block - 1) % FOLDS
    held_out = targets.repeat(1 + len(sets) * len(RIDGES), 1, 1)
    for each in fold.unique():
        own, theirs = phi[fold == each], targets[fold == each]
        held_out[1:, fold == each] -= own @ _solutions(_factors(gram - own.T @ own, sets), moments - own.T @ theirs)
        yield 2 * CALL_ROWS + count // 10

    # [candidates, rows, obs], the first being no ridge. `share` is least squares, held back by a prior at 0.
    wrong, gap = held_out.chunk(2, dim=-1)
    blocks = count / block
    share = ((wrong * gap).mean(1) / (gap.square().mean(1) + wrong.square().mean(1) / blocks + 1e-12)).clamp(0, 1)
    share[0] = 0
    as_linear = slice(1, 1 + 2 * len(RIDGES))  # the candidates with no waves, if the linear model has the whole share
    linear_trust = (-blocks * ((wrong - gap)[as_linear].square().mean(1) + 1e-12).log()).softmax(0)
    linear_left = (linear_trust[:, None] * (wrong - gap)[as_linear]).sum(0) / scale
    wrong = wrong - share[:, None] * gap
    noise = wrong.square().mean(1) + 1e-12
    evidence = -blocks * noise.log()
    evidence[0] += ODDS
    trust = evidence.softmax(0)
    yield 2 * CALL_ROWS + count // 10

    factors = list(_factors(gram, sets))
    of_error, of_gap = _solutions(factors, moments).chunk(2, dim=-1)
    by_set = zip(factors, trust[1:].mean(1).view(len(sets), -1, 1, 1), strict=True)
    covariances = [axes @ ((part * shrinkage).sum(0) * axes.T) for (axes, shrinkage), part in by_set]
    weights = (trust[1:, None] * (of_error - share[1:, None] * of_gap)).sum(0)
    share = (trust * share).sum(0, keepdim=True)
    weights[:inputs] += share * linear
    left = (trust[:, None] * wrong).sum(0) / scale
    scores, missed = left / variance.sqrt(), (error - left).square().mean(0, keepdim=True)
    far = linear + (linear_trust[:, None] * (of_error - of_gap)[: len(linear_trust), :inputs]).sum(0)
    # The network is distrusted if the linear model errs less here, and its share does much of the work.
    raw, gap, fitted = error.square().mean(0) + 1e-12, gap[0] / scale, linear_left.square().mean(0)
    is_bent = fitted > BENT * left.square().mean(0)  # a line fitted to a bend says nothing of other places
    fitted = FITTED_HANDICAP * fitted.masked_fill(is_bent, torch.inf)
    linear_error = torch.minimum((error - gap).square().mean(0), fitted)
    benefit = torch.minimum(raw - linear_error, (share * gap).square().mean(0, keepdim=True))
    return Residual(
        *region,
        weights=weights,
        share=share,
        covariance=torch.stack(covariances).sum(0).float(),
        noise=(trust[1:] * noise[1:]).sum(0, keepdim=True),
        missed=missed,
        widening=2 * (scores.abs().quantile(0.9, 0, keepdim=True) / Z_90).clamp(0.1, 1e3).log() * blocks / (blocks + 3),
        persistence=_persistence(scores),
        far=far,
        distrust=fleet.linearity * (DISTRUST * benefit / raw).clamp(0, 1),
    ), left


def _factors(gram: Tensor, sets: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """For each set, axes [features, rank] and their shrinkage [ridges, rank, 1], such that the inverse of
    gram + ridge / prior covariance is axes shrinkage axes'."""
    for root in sets:
        eigenvalues, axes = torch.linalg.eigh(root.T @ gram @ root)
        yield root @ axes, 1 / (eigenvalues.clamp(min=0) + gram.new_tensor(RIDGES)[:, None])[..., None]


def _solutions(factors: Iterable[tuple[Tensor, Tensor]], moments: Tensor) -> Tensor:
    """[sets * ridges, features, targets]"""
    return torch.cat([axes @ (shrinkage * (axes.T @ moments)) for axes, shrinkage in factors]).float()


def _region(x: Tensor) -> Region:
    """An ellipsoid round the rows. The fewer they are, the more it has of the logs' own spread, which is 1."""
    count, size = x.shape
    centred = (x - x.mean(0)).double()
    covariance = centred.T @ centred / count + (size / count + 1e-4) * torch.eye(size).to(centred)
    whitening = torch.linalg.inv(torch.linalg.cholesky(covariance)).T
    radius = (centred @ whitening).square().sum(-1).quantile(COVERED).clamp(min=size + 3 * (2 * size) ** 0.5).sqrt()
    whitening = (whitening / radius).float()
    frequencies = torch.randn(
        size + 1, WAVES * (2 if size <= FEW_INPUTS else 1), generator=torch.Generator().manual_seed(0)
    ).to(x)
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
