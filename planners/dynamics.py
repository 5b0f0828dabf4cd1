"""All that a planner knows of a model."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor


class Step(NamedTuple):
    next_obs: Tensor  # [..., obs]
    reward: Tensor  # [...]
    terminated: Tensor  # [...] bool
    uncertainty: Tensor  # [...] epistemic: how much the model's members disagree; 0 for an exact model


class Path(NamedTuple):
    """Several steps, on a new first axis."""

    next_obs: Tensor
    reward: Tensor
    terminated: Tensor


class Dynamics(Protocol):
    def step(self, obs: Tensor, action: Tensor) -> Step:
        """The expected step from obs [..., obs] and action [..., action].

        Planners pass [tasks, rows, dim]; a model of several tasks at once reads the first axis as the task.
        """


@runtime_checkable
class ParticleDynamics(Dynamics, Protocol):
    def step_particles(self, obs: Tensor, action: Tensor, generator: torch.Generator, first: int = 0) -> Step:
        """A sampled step for [particles, tasks, rows, dim]. Particle `i` follows the ensemble's member `first + i`,
        counting round."""


@runtime_checkable
class PathDynamics(Dynamics, Protocol):
    def follow_mean(self, obs: Tensor, act: Callable[[int, Tensor], Tensor], steps: int) -> Path:
        """So many expected steps from obs [tasks, rows, obs] under `act(step, obs)`, in less time than one by one."""
