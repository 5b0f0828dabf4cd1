"""All that a planner knows of a model."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, Self, runtime_checkable

import torch
from torch import Tensor

from .settings import MetamodelError

Act = Callable[[int, Tensor], Tensor]  # (step, obs) -> action


class _Predictions(NamedTuple):
    next_obs: Tensor  # [..., obs]
    reward: Tensor  # [...]
    terminated: Tensor  # [...] bool
    uncertainty: Tensor  # [...] epistemic: how much the model's members disagree; 0 for an exact model


class Step(_Predictions):
    """A tuple of four predictions, with two more fields that are read by name.

    `trust` [...] says how far to believe them, from 0 to 1; by default, wholly. `stake` [...] is what a step that is
    not believed forfeits: its reward's lead over the worst one.
    """

    trust: Tensor
    stake: Tensor | None

    def __new__(
        cls,
        next_obs: Tensor,
        reward: Tensor,
        terminated: Tensor,
        uncertainty: Tensor,
        trust: Tensor | None = None,
        stake: Tensor | None = None,
    ) -> Self:
        step = super().__new__(cls, next_obs, reward, terminated, uncertainty)
        step.trust, step.stake = torch.ones(()) if trust is None else trust, stake
        return step

    def _replace(self, **changes: Tensor) -> "Step":  # type: ignore[misc, override]
        return Step(**self._asdict() | vars(self) | changes)


class Path(NamedTuple):
    """Several steps, on a new first axis."""

    next_obs: Tensor
    reward: Tensor
    terminated: Tensor
    trust: Tensor | None = None
    stake: Tensor | None = None


class Dynamics(Protocol):
    def step(self, obs: Tensor, action: Tensor) -> Step:
        """The expected step from obs [..., obs] and action [..., action].

        Planners pass [tasks, rows, dim]; a model of several tasks at once reads the first axis as the task.
        """


@runtime_checkable
class EnsembleDynamics(Dynamics, Protocol):
    members: int

    def roll_out(
        self,
        obs: Tensor,
        act: Act,
        steps: int,
        generator: torch.Generator | None = None,
        first: int | None = None,
        with_trust: bool = False,
    ) -> Path:
        """Along the mean from obs [tasks, rows, obs]; or, with a generator, sampled from [particles, tasks, rows, obs].
        Particle `i` follows the member `first + i`, counting round. With no `first`, it meets each member in turn."""


def step_by_step(dynamics: Dynamics, obs: Tensor, act: Act, steps: int) -> Path:
    """Expected steps in any model."""
    taken, rows = [], obs.shape[:-1]
    for index in range(steps):
        step = dynamics.step(obs.clone(), act(index, obs))  # a user's step may change what it is given
        if not isinstance(step, Step) or getattr(step.reward, "shape", None) != rows:
            raise MetamodelError(f"step must return a Step of tensors, here with a reward of shape {[*rows]}")
        others = step.reward, step.terminated, step.trust.to(obs), *([] if step.stake is None else [step.stake])
        taken.append((obs := step.next_obs.clone(), *(part.expand(rows).clone() for part in others)))
    return Path(*map(torch.stack, zip(*taken, strict=True)))
