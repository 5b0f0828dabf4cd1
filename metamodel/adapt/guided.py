"""The policy and its critic, lent to other libraries' planners as a model."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..model.dynamics import TaskDynamics
from ..planners.dynamics import Step
from ..planners.policy import Policy


class GuidedDynamics:
    """An action here is an offset from the policy's. The reward is r + discount * V(s') - V(s), so that a short plan's
    sum is what it gains over following the policy."""

    def __init__(self, dynamics: TaskDynamics, policy: Policy, discount: float, reach: float) -> None:
        """Offsets go up to `reach` half ranges either way."""
        self.dynamics, self.policy, self.discount = dynamics, policy, discount
        self.obs_size, self.action_size = dynamics.obs_size, dynamics.action_size
        self._low, self._high = dynamics.action_low, dynamics.action_high
        self._reach = reach * (self._high - self._low) / 2

    @property
    def action_low(self) -> Tensor:
        return -self._reach

    @property
    def action_high(self) -> Tensor:
        return self._reach.clone()

    @torch.autocast("cpu", enabled=False)
    def step(self, obs: ArrayLike | Tensor, action: ArrayLike | Tensor, **options: object) -> Step:
        """`options` are `sample` and `generator`, as in the model's own `step`."""
        obs, action, shape = self._commands(obs, action)
        step = self.dynamics.step(obs, action, **options)  # type: ignore[arg-type]
        now, then = self.policy.value(torch.stack([obs, step.next_obs]))
        step = step._replace(reward=step.reward + self.discount * then.masked_fill(step.terminated, 0) - now)
        return Step(*(part.reshape((*shape, *part.shape[2:])) for part in step))

    @torch.autocast("cpu", enabled=False)
    def action(self, obs: ArrayLike | Tensor, offset: ArrayLike | Tensor) -> np.ndarray | Tensor:
        """What to send to the real system: a tensor if `obs` is one, and otherwise an array."""
        _, action, shape = self._commands(obs, offset)
        action = action.reshape(*shape, self.action_size)
        return action if isinstance(obs, Tensor) else action.numpy(force=True)

    def _commands(self, obs: ArrayLike | Tensor, offset: ArrayLike | Tensor) -> tuple[Tensor, Tensor, tuple[int, ...]]:
        obs, offset, shape = self.dynamics.as_rows(obs, offset)
        return obs[0], (self.policy.action(obs[0]) + offset[0]).clamp(self._low, self._high), shape
