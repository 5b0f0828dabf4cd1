"""What every planner looks like from outside, and the simplest one: a task-conditioned policy with its critics."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .actor_critic import VALUE_SCALE, ActorCritic
from .checks import finite_copy, torch_defaults
from .networks import Weights
from .settings import MetamodelError


class Agent:
    """Subclasses write `decide`, for a batch of tasks."""

    device: torch.device
    obs_size: int | None = None
    bounds: tuple[Tensor, Tensor] | None = None

    def limited(self, obs_size: int, low: Tensor, high: Tensor) -> Self:
        self.obs_size, self.bounds = obs_size, (low, high)
        return self

    def reset(self) -> None:
        """Call at the start of each episode."""

    def act(self, obs: ArrayLike | Tensor) -> np.ndarray:
        """The action for one observation [obs], or one action a task for [tasks, obs]."""
        with torch_defaults(inference=True):
            given = finite_copy("obs", obs)
            batch, size = torch.atleast_2d(given).to(self.device), self.obs_size
            if batch.ndim > 2 or not batch.numel() or batch.shape[1] != (size or batch.shape[1]):
                raise MetamodelError(f"obs must be [{size or 'obs'}] or [tasks, {size or 'obs'}], not {[*given.shape]}")
            action = self.decide(batch)
            actions = (action.clamp(*self.bounds) if self.bounds else action).cpu().numpy().copy()
        return actions if given.ndim == 2 else actions[0]

    def decide(self, obs: Tensor) -> Tensor:
        raise NotImplementedError


class Policy(Agent):
    """Acts alone, or guides MPC. For tasks [tasks, task] it has one actor-critic, or one for each.

    Those share their scalers, and run in one batched product a layer.
    """

    def __init__(self, nets: Sequence[ActorCritic], tasks: Tensor) -> None:
        self.nets = nets[:1] if all(net is nets[0] for net in nets) else nets
        self.tasks, self.device, self.obs_size = tasks[:, None], tasks.device, len(nets[0].obs_scaler.mean)
        with torch.no_grad():
            self.actors = Weights.join([net.actor.weights() for net in self.nets])
            self.critics = Weights.join([net.critics.weights() for net in self.nets])
        self.value_scales = VALUE_SCALE * torch.stack([net.reward_scale for net in self.nets])[:, None]

    def decide(self, obs: Tensor) -> Tensor:
        return self.action(obs[:, None])[:, 0]

    def action(self, obs: Tensor) -> Tensor:
        """The policy's mode: [..., tasks, rows, obs] -> [..., tasks, rows, action]."""
        return self.nets[0].action_scaler.restore(self._by_task(self._mode(self._states(obs)), obs))

    def value(self, obs: Tensor) -> Tensor:
        """[..., tasks, rows]: the lower critic's value of following the policy, in units of reward."""
        states = self._states(obs)
        inputs = torch.cat([states, self._mode(states)], dim=-1)
        values = self.critics(inputs if len(inputs) == 1 else inputs.repeat_interleave(2, dim=0))
        return self._by_task(values.view(len(inputs), 2, -1).amin(1) * self.value_scales, obs)[..., 0]

    def _states(self, obs: Tensor) -> Tensor:
        """[nets, rows, state]"""
        states = self.nets[0].state(obs, self.tasks.expand(*obs.shape[:-1], -1))
        return (states if len(self.nets) == 1 else states.movedim(-3, 0)).reshape(len(self.nets), -1, states.shape[-1])

    def _mode(self, states: Tensor) -> Tensor:
        return self.actors(states).chunk(2, dim=-1)[0].tanh()

    def _by_task(self, x: Tensor, obs: Tensor) -> Tensor:
        """From [nets, rows, ...] back to the leading shape of `obs`."""
        *leading, tasks, rows, _ = obs.shape
        size = x.shape[2:] or (1,)
        if len(self.nets) == 1:
            return x.view(*leading, tasks, rows, *size)
        return x.view(tasks, *leading, rows, *size).movedim(0, -3)
