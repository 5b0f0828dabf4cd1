"""Compare ways of acting by what they earn in the model."""

from collections.abc import Callable

import torch
from torch import Tensor

from .dynamics import TaskDynamics

STEPS = 150


def model_returns(
    dynamics: TaskDynamics, act: Callable[[Tensor], Tensor], obs: Tensor, steps: int, generator: torch.Generator
) -> Tensor:
    """[particles, tasks, rows] from obs [particles, tasks, rows, obs]. The members take the particles in turn.

    The noise is drawn: along the model's mean, a gait too delicate for the real system looks the best.
    """
    total, alive = obs.new_zeros(obs.shape[:-1]), obs.new_ones(obs.shape[:-1])
    for _ in range(steps):
        step = dynamics.step_particles(obs, act(obs), generator)
        total += alive * step.reward
        alive, obs = alive.masked_fill(step.terminated, 0), step.next_obs
    return total


def is_clear(gains: Tensor, members: int, errors: float = 2.0) -> bool:
    """Whether paired gains [particles, ...] are so many standard errors above 0, and above 0 in every member, as
    ME-TRPO asks (Kurutach et al., 2018). A gain that one member denies is likely to exploit the others' errors."""
    in_each = all(gains[member::members].mean() > 0 for member in range(min(members, len(gains))))
    return in_each and bool(gains.mean() > errors * gains.std() / gains.numel() ** 0.5)
