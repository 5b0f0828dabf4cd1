"""The policy and its critic, lent to other libraries' planners as a model."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..model.dynamics import TaskDynamics
from ..planners.dynamics import Act, Path, Step
from ..planners.policy import Policy


class GuidedDynamics:
    """An action here is an offset from the policy's. The reward is r + discount * V(s') - V(s), so that a short plan's
    sum is what it gains over following the policy."""

    def __init__(self, dynamics: TaskDynamics, policy: Policy, discount: float, reach: float) -> None:
        """Offsets go up to `reach` half ranges either way."""
        self.dynamics, self.policy, self.discount = dynamics, policy, discount
        self.obs_size, self.action_size = dynamics.obs_size, dynamics.action_size
        self.members = dynamics.members
        self._low, self._high = dynamics.action_low, dynamics.action_high
        self._reach = reach * (self._high - self._low) / 2

    @property
    def action_low(self) -> Tensor:
        return -self._reach

    @property
    def action_high(self) -> Tensor:
        return self._reach.clone()

    @torch.autocast("cpu", enabled=False)
    def step(self, obs: ArrayLike | Tensor, action: ArrayLike | Tensor, **options: Any) -> Step:
        """`options` are `sample` and `generator`, as in the model's own `step`."""
        obs, action, shape = self._commands(obs, action)
        step = self.dynamics.step(obs, action, **options)
        now, then = self.policy.value(torch.stack([obs, step.next_obs]))
        step = step._replace(reward=self._gain(step, now, then))
        return Step(*(part.reshape((*shape, *part.shape[2:])) for part in step))

    @torch.autocast("cpu", enabled=False)
    def roll_out(self, obs: Tensor, act: Act, *args: Any, **options: Any) -> Path:
        """As the model's own `roll_out`, with `act` giving offsets."""
        path = self.dynamics.roll_out(obs, lambda step, seen: self._command(seen, act(step, seen)), *args, **options)
        values = self.policy.value(torch.cat([obs[None], path.next_obs]))
        return path._replace(reward=self._gain(path, values[:-1], values[1:]))

    @torch.autocast("cpu", enabled=False)
    def action(self, obs: ArrayLike | Tensor, offset: ArrayLike | Tensor) -> np.ndarray | Tensor:
        """What to send to the real system: a tensor if `obs` is one, and otherwise an array."""
        _, action, shape = self._commands(obs, offset)
        action = action.reshape(*shape, self.action_size)
        return action if isinstance(obs, Tensor) else action.numpy(force=True)

    def _commands(self, obs: ArrayLike | Tensor, offset: ArrayLike | Tensor) -> tuple[Tensor, Tensor, tuple[int, ...]]:
        obs, offset, shape = self.dynamics.as_rows(obs, offset)
        return obs[0], self._command(obs[0], offset[0]), shape

    def _command(self, obs: Tensor, offset: Tensor) -> Tensor:
        return (self.policy.action(obs) + offset).clamp(self._low, self._high)

    def _gain(self, taken: Step | Path, now: Tensor, then: Tensor) -> Tensor:
        return taken.reward + self.discount * then.masked_fill(taken.terminated, 0) - now
