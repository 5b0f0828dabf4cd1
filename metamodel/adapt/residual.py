"""The Bayesian last layer: ridge regression on what the ensemble, set to a task, still gets wrong in its context.

Each column of the state has a few candidates: no correction; and ridges of several strengths on the inputs alone, or
on all features, each with the share of the linear model that suits it. They are averaged by how well they predict
blocks of the context that they were not fitted to. Neighbouring steps are too alike to check each other, which is
also why the marginal likelihood would choose too weak a ridge.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..data.logs import Transitions
from ..model.correction import Correction, CorrectionPrior, features
from ..model.world import WorldModel, spread

MIN_ROWS, MAX_ROWS = 12, 6000
BLOCKS, LONGEST_BLOCK = 12, 40  # a context is cut into at least so many blocks, of at most so many rows
FEWEST_BLOCKS, SHORT_BLOCK = 4, 12  # but into fewer, where they would be so short as to vouch for each other
RIDGES = (1e3, 1e2, 1e1, 1.0, 1e-1, 1e-2, 1e-3)  # with features of unit length
ODDS = 3.0  # nats by which no correction leads before any row is seen
OUTLIER = 25.0  # times the median squared error, beyond which a row counts less
Z_90 = 1.6449


class Ridges(NamedTuple):
    """One set of features at every strength."""

    basis: Tensor  # [members, features, directions]
    shrink: Tensor  # [ridges, members, directions] 1 / (eigenvalue + ridge)
    moments: Tensor  # [members, directions, targets]
    held_out: Tensor  # [ridges, rows, targets] the errors of the members' mean on each block, if fitted to the others

    @staticmethod
    def of(phi: Tensor, root: Tensor, targets: Tensor, block: int) -> "Ridges":
        """phi [members, rows, features] and targets [members, rows, targets], with `root` as the prior's."""
        phi = phi @ root
        length = phi.square().sum(-1).mean().sqrt()
        eigenvalues, axes = torch.linalg.eigh(phi.mT.double() @ phi.double() / length**2)
        axes = axes.to(phi) / length
        phi, ridges = phi @ axes, phi.new_tensor(RIDGES)[:, None, None]
        shrink, moments = 1 / (eigenvalues.clamp(min=0).to(phi) + ridges), phi.mT @ targets
        blocks, eye, held_out = phi.unflatten(1, (-1, block)), torch.eye(block).to(phi), []
        for each in shrink:  # leaving a block out turns its errors e into (I - H)^-1 e, H being its hat matrix
            errors = (targets - phi @ (each[..., None] * moments)).unflatten(1, (-1, block))
            hat = (blocks * each[:, None, None]) @ blocks.mT
            held_out.append(torch.linalg.solve_ex(1.00001 * eye - hat, errors).result.flatten(1, 2).mean(0))
        return Ridges(root @ axes, shrink, moments, torch.stack(held_out).nan_to_num(1e6, 1e6, -1e6))


def fit_residual(
    world: WorldModel, prior: CorrectionPrior, z: Tensor, context: Transitions
) -> tuple[Correction, float | None]:
    """Also its mean held-out error in the network's own standard deviations, if there were rows enough to fit it."""
    none, domain = Correction.none(world), world.domain
    if context.size < MIN_ROWS:
        return none, None
    block = min(LONGEST_BLOCK, max(context.size // BLOCKS, min(SHORT_BLOCK, context.size // FEWEST_BLOCKS)))
    index = torch.arange(context.size % block, context.size, device=z.device).view(-1, block)
    rows = context.rows(index[:: -(-index.numel() // MAX_ROWS)].flatten())

    head, x = world.dynamics.at(z[None]), domain.inputs(rows.obs, rows.action)[None, None]
    predicted, phi, inputs = head(x)[0], features(head, x)[:, 0], len(prior.linear)
    mean, variance = predicted.mean[:, 0], predicted.log_variance.exp().mean(0)[0] + spread(predicted.mean)[0]
    error = (domain.change(rows.next_obs - rows.obs).clamp(-1e3, 1e3) - mean) * domain.moving
    scale = _row_weights(error.mean(0), variance).sqrt()[:, None]
    targets = scale * torch.cat([error, (phi[..., -inputs:] @ prior.linear - mean) * domain.moving], dim=-1)
    inputs_only = torch.eye(phi.shape[-1]).to(phi)[:, -inputs:]
    linear = Ridges.of(scale * phi[:1], inputs_only, targets.mean(0, keepdim=True), block)
    full = Ridges.of(scale * phi, prior.root, targets, block)

    # [candidates, rows, obs], the first being no ridge. `share` is least squares, held back by a prior at 0.
    wrong, gap = torch.cat([targets.mean(0)[None], linear.held_out, full.held_out]).chunk(2, dim=-1)
    blocks = len(scale) / block
    share = ((wrong * gap).mean(1) / (gap.square().mean(1) + wrong.square().mean(1) / blocks + 1e-12)).clamp(0, 1)
    share[0] = 0
    wrong = wrong - share[:, None] * gap
    noise = wrong.square().mean(1) + 1e-12
    evidence = -blocks * noise.log()
    evidence[0] += ODDS
    trust = evidence.softmax(0)

    weights, spectra = torch.zeros_like(none.weights), []
    per_set = zip(*(each[1:].chunk(2) for each in (trust, share, noise)), strict=True)
    for ridges, (own_trust, own_share, own_noise) in zip((linear, full), per_set, strict=True):
        of_error, of_gap = ridges.moments.chunk(2, dim=-1)
        solved = ridges.shrink[..., None] * (of_error - own_share[:, None, None] * of_gap)
        weights += ridges.basis @ (own_trust[:, None, None] * solved).sum(0)
        spectra.append(ridges.shrink[:, 0].T @ (own_trust * own_noise))
    share = (trust * share).sum(0)
    weights[:, -inputs:] += share * prior.linear

    scores = (trust[:, None] * wrong).sum(0) / scale / variance.sqrt()
    widening = 2 * (scores.abs().quantile(0.9, dim=0) / Z_90).clamp(0.1, 1e3).log() * blocks / (blocks + 3)
    basis = torch.cat([linear.basis[0], full.basis[0]], dim=-1)
    correction = Correction(none.motors, 1 - share, weights, basis, torch.cat(spectra), widening, persistence(scores))
    return correction, scores[:, domain.moving > 0].abs().mean().item()


def persistence(errors: Tensor) -> Tensor:
    """[columns] the correlation between neighbouring rows of errors [rows, columns], from 0 to 0.95."""
    errors = errors.clamp(-3 * errors.abs().mean(0), 3 * errors.abs().mean(0))
    return ((errors[1:] * errors[:-1]).sum(0) / (errors.square().sum(0) + 1e-12)).clamp(0, 0.95)


def _row_weights(error: Tensor, variance: Tensor) -> Tensor:
    """Rows that the network knows to be noisy, such as contacts, count less; and so does a glitch of a sensor."""
    expected = variance.mean(-1)
    weights = 1 / (expected + expected.mean())
    squares = error.square().mean(-1) * weights
    weights = weights / (squares / (OUTLIER * squares.median() + 1e-12)).clamp(min=1)
    return weights / weights.mean()
