"""The policy and its critic, lent to other libraries' planners as a model."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..model.dynamics import TaskDynamics
from ..planners.checks import full_precision, real_numbers
from ..planners.dynamics import Step
from ..planners.policy import Policy


class GuidedDynamics:
    """An action here is an offset from the policy's. The reward is r + discount * V(s') - V(s), so that a short plan's
    sum is what it gains over following the policy."""

    def __init__(self, dynamics: TaskDynamics, policy: Policy, discount: float, reach: float) -> None:
        """Offsets go up to `reach` half ranges either way."""
        self.dynamics, self.policy, self.discount = dynamics, policy, discount
        self.obs_size, self.action_size = dynamics.obs_size, dynamics.action_size
        self.members, self.layout, self.state = dynamics.members, dynamics.layout, dynamics.state
        self._low, self._high = dynamics.action_low, dynamics.action_high
        self._reach = reach * (self._high - self._low) / 2

    @property
    def action_low(self) -> Tensor:
        return -self._reach

    @property
    def action_high(self) -> Tensor:
        return self._reach.clone()

    @full_precision()
    def step(self, obs: ArrayLike | Tensor, action: ArrayLike | Tensor, **options: Any) -> Step:
        """`options` are those of the model's own `step`."""
        state, command = self._commands(obs, action)
        step = self.dynamics.step(state, command, **options)
        both = torch.stack(torch.broadcast_tensors(state, step.next_obs))
        now, then = self.policy.value(both.reshape(1, -1, self.obs_size)).view(both.shape[:-1])
        return step._replace(reward=step.reward + self.discount * then.masked_fill(step.terminated, 0) - now)

    @full_precision()
    def action(self, obs: ArrayLike | Tensor, offset: ArrayLike | Tensor) -> np.ndarray | Tensor:
        """What to send to the real system: a tensor if `obs` is one, and otherwise an array."""
        is_bare = self.layout.history and real_numbers("obs", obs).shape[-1:] == (self.layout.observed,)
        _, command = self._commands(self.state(obs) if is_bare else obs, offset)
        return command if isinstance(obs, Tensor) else command.numpy(force=True)

    def _commands(self, obs: ArrayLike | Tensor, offset: ArrayLike | Tensor) -> tuple[Tensor, Tensor]:
        """The states and their commands, in one leading shape."""
        state, offset, shape = self.dynamics.as_rows(obs, offset)
        command = (self.policy.action(state[0]) + offset[0]).clamp(self._low, self._high)
        return state.reshape(*shape, self.obs_size), command.reshape(*shape, self.action_size)
