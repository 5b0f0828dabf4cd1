"""Many-step predictions, with bands from sampled trajectories."""

from typing import NamedTuple

import torch
from torch import Tensor

from .world import Ensemble, Gaussian

PARTICLES = 24  # in each member


class Rollout(NamedTuple):
    mean: Tensor  # [..., steps, obs] the observation after each step along the ensemble's mean
    low: Tensor
    high: Tensor
    reward: Tensor  # [..., steps] along that path


def sample_paths(
    ensemble: Ensemble, members: int, obs: Tensor, actions: Tensor, exogenous: Tensor, persistence: Tensor
) -> Tensor:
    """[particles, rows, steps, observed] in one task, from states [rows, obs] under actions [rows, steps, action], with
    the `exogenous` inputs [steps, rows, k] that follow each step.

    A particle keeps its member and its draw of the residual. Its noise persists from step to step as the context's
    errors did: drawn afresh, it would cancel where a model's errors add up. All rows share the same draws.
    """
    generator, observed = torch.Generator(obs.device).manual_seed(0), ensemble.domain.layout.observed

    def draw() -> Tensor:
        half = torch.randn(members, 1, PARTICLES // 2, 1, observed, generator=generator, device=obs.device)
        return torch.cat([half, -half], dim=2).to(obs).expand(-1, -1, -1, len(obs), -1).flatten(2, 3)

    def perturbed(change: Gaussian) -> Tensor:
        drawn = change.mean + (0.5 * change.log_variance).exp() * noise
        return drawn if change.doubt is None else drawn + change.doubt.sqrt() * own

    state, own, noise, path = obs.repeat(members, 1, PARTICLES, 1), draw(), draw(), []
    for action, following in zip(actions.unbind(1), exogenous, strict=True):
        action, following = (x.repeat(members, 1, PARTICLES, 1) for x in (action, following))
        state = ensemble.step(state, action, perturbed, following).next_obs
        noise = persistence * noise + (1 - persistence.square()).sqrt() * draw()
        path.append(state.view(-1, *obs.shape)[..., :observed])
    return torch.stack(path, dim=2)


def band(paths: Tensor, mean: Tensor, level: float, scale: Tensor) -> tuple[Tensor, Tensor]:
    """The central `level` of the paths, stretched about their median by `scale` [steps], and so as to hold `mean`."""
    ordered, last = paths.sort(0).values, len(paths) - 1
    places = torch.tensor([0.5 - level / 2, 0.5, 0.5 + level / 2], device=paths.device) * last
    below, part = places.long().clamp(max=last - 1), places.view(3, 1, 1, 1).to(paths)
    low, median, high = ordered[below].lerp(ordered[below + 1], part - below.view(3, 1, 1, 1))
    return median.lerp(low, scale[:, None]).minimum(mean), median.lerp(high, scale[:, None]).maximum(mean)
