"""What the public predictions are made of: a state from a caller's readings, and bands from sampled trajectories."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..errors import MetamodelError
from ..planners.checks import real_numbers
from ..planners.networks import in_float32
from .domain import side_by_side
from .world import Ensemble, Gaussian

Array = ArrayLike | Tensor
Past = Mapping[str, Array]

NEWTON_STEPS, NUDGE = 3, 0.1  # the second in half ranges
PULL = 1e-3  # of the resting action to the middle of its range, for actions that change nothing
PARTICLES = 24  # in each member


class Rollout(NamedTuple):
    mean: Tensor  # [..., steps, obs] the observation after each step along the ensemble's mean
    low: Tensor
    high: Tensor
    reward: Tensor  # [..., steps] along that path


def as_tensor(name: str, values: Array, size: int, like: Tensor) -> Tensor:
    is_real = isinstance(values, Tensor) and not values.is_complex()
    tensor: Any = values if is_real else torch.from_numpy(np.array(real_numbers(name, values), float))
    if not size:
        raise MetamodelError(f"{name} was given, and this model was trained without exogenous inputs")
    if tensor.ndim == 0 or tensor.shape[-1] != size:
        raise MetamodelError(f"{name} must be [..., {size}], not {list(tensor.shape)}")
    return tensor.to(like)


def state_of(ensemble: Ensemble, like: Tensor, obs: Array, exogenous: Array | None, past: Past | None) -> Tensor:
    """Steps before the oldest that is given are taken to have been like it."""
    layout = ensemble.domain.layout

    def readings(prefix: str, obs: Array, exogenous: Array | None) -> list[Tensor]:
        if layout.exogenous and exogenous is None:
            raise MetamodelError(f"{prefix}exogenous is missing, and this model has {layout.exogenous} such inputs")
        given = [("obs", obs, layout.observed), ("exogenous", exogenous, layout.exogenous)]
        return [as_tensor(prefix + name, x, size, like) for name, x, size in given if x is not None]

    present = _joined("obs and exogenous", readings("", obs, exogenous))
    if past is not None and not (
        isinstance(past, Mapping) and {"obs", "action"} <= {*past} <= {"obs", "action", "exogenous"}
    ):
        raise MetamodelError("past must be a dict of `obs`, `action` and any `exogenous`, each [..., steps, dim]")
    if past is not None and layout.history:
        action = as_tensor("past action", past["action"], layout.action, like)
        parts = [*readings("past ", past["obs"], past.get("exogenous")), action]
        if len({part.shape[-2:-1] for part in parts}) > 1 or action.ndim < 2:
            raise MetamodelError(f"past arrays must be [..., steps, dim] alike, not {[[*x.shape] for x in parts]}")
        if steps := action.shape[-2]:
            newest_first = (steps - 1 - torch.arange(layout.history, device=like.device)).clamp(min=0)
            return _joined("obs and past", [present, _joined("past arrays", parts)[..., newest_first, :].flatten(-2)])
    return layout.at_rest(present, resting_action(ensemble, present)) if layout.history else present


@torch.no_grad()
@in_float32()
def resting_action(ensemble: Ensemble, readings: Tensor) -> Tensor:
    """[..., action] that comes nearest to keeping readings [..., present] as they are, by Gauss-Newton."""
    domain, rows = ensemble.domain, readings.reshape(-1, readings.shape[-1])
    identity = torch.eye(domain.action_size).to(rows)
    nudges, unit = torch.cat([0 * identity[:1], NUDGE * identity]), rows.new_zeros(len(rows), 1, domain.action_size)
    for _ in range(NEWTON_STEPS):
        action = domain.action.restore(unit + nudges).view(1, ensemble.tasks, -1, domain.action_size)
        state = domain.layout.at_rest(rows.repeat_interleave(len(nudges), 0).view(*action.shape[:-1], -1), action)
        moved = domain.observed(ensemble.step(state, action).next_obs.mean(0) - state[0]) / domain.change.std
        moved = moved.view(len(rows), len(nudges), -1)
        slopes = (moved[:, 1:] - moved[:, :1]) / NUDGE
        step = torch.linalg.solve(slopes @ slopes.mT + PULL * identity, slopes @ moved[:, :1].mT + PULL * unit.mT)
        unit = (unit - step.mT).clamp(-1, 1)
    return domain.action.restore(unit).view(*readings.shape[:-1], -1)


def _joined(names: str, parts: list[Tensor]) -> Tensor:
    try:
        return side_by_side(*parts)
    except RuntimeError as error:
        raise MetamodelError(f"{names} differ in rows: {[[*part.shape] for part in parts]}") from error


def sample_paths(ensemble: Ensemble, members: int, obs: Tensor, actions: Tensor, exogenous: Tensor) -> Tensor:
    """[particles, rows, steps, observed] in one task, from states [rows, obs] under actions [rows, steps, action], with
    the `exogenous` inputs [steps, rows, k] that follow each step.

    A particle keeps its member. Its noise persists from step to step as the context's
    errors did: drawn afresh, it would cancel where a model's errors add up. All rows share the same draws.
    """
    generator, observed = torch.Generator(obs.device).manual_seed(0), ensemble.domain.layout.observed

    def draw() -> Tensor:
        half = torch.randn(members, 1, PARTICLES // 2, 1, observed, generator=generator, device=obs.device)
        return torch.cat([half, -half], dim=2).to(obs).expand(-1, -1, -1, len(obs), -1).flatten(2, 3)

    def perturbed(change: Gaussian) -> Tensor:
        return change.mean + (0.5 * change.log_variance).exp() * noise

    persistence = ensemble.residual.persistence if ensemble.residual else obs.new_zeros(())
    state, noise, path = obs.repeat(members, 1, PARTICLES, 1), draw(), []
    for action, following in zip(actions.unbind(1), exogenous, strict=True):
        noise = persistence * noise + (1 - persistence.square()).sqrt() * draw()
        action, following = (x.repeat(members, 1, PARTICLES, 1) for x in (action, following))
        state = ensemble.step(state, action, perturbed, following).next_obs
        path.append(state.view(-1, *obs.shape)[..., :observed])
    return torch.stack(path, dim=2)


def band(paths: Tensor, mean: Tensor, level: float, scale: Tensor) -> tuple[Tensor, Tensor]:
    """The central `level` of the paths, stretched about their median by `scale` [steps], and so as to hold `mean`."""
    ordered, last = paths.sort(0).values, len(paths) - 1
    places = torch.tensor([0.5 - level / 2, 0.5, 0.5 + level / 2], device=paths.device) * last
    below, part = places.long().clamp(max=last - 1), places.view(3, 1, 1, 1).to(paths)
    low, median, high = ordered[below].lerp(ordered[below + 1], part - below.view(3, 1, 1, 1))
    return median.lerp(low, scale[:, None]).minimum(mean), median.lerp(high, scale[:, None]).maximum(mean)
