"""All that a planner knows of a model."""

from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor


class Step(NamedTuple):
    next_obs: Tensor  # [..., obs]
    reward: Tensor  # [...]
    terminated: Tensor  # [...] bool
    uncertainty: Tensor  # [...] epistemic: how much the model's members disagree; 0 for an exact model


class Dynamics(Protocol):
    def step(self, obs: Tensor, action: Tensor) -> Step:
        """The expected step from obs [..., obs] and action [..., action].

        Planners pass [tasks, rows, dim]; a model of several tasks at once reads the first axis as the task.
        Where they need no uncertainty, they call a method `step_mean` instead, if there is one.
        """


@runtime_checkable
class ParticleDynamics(Dynamics, Protocol):
    def step_particles(self, obs: Tensor, action: Tensor, generator: torch.Generator, first: int = 0) -> Step:
        """A sampled step for [particles, tasks, rows, dim]. Particle `i` follows the ensemble's member `first + i`,
        counting round."""
