"""What every planner looks like from outside, and the simplest one: a task-conditioned policy with its critics."""

from copy import copy
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .actor_critic import ActorCritic
from .checks import finite_copy, torch_defaults
from .networks import unless_identity
from .settings import MetamodelError


class Agent:
    """Subclasses write `decide`, for a batch of tasks."""

    device: torch.device
    obs_size: int | None = None
    bounds: tuple[Tensor, Tensor] | None = None
    holds_limits = True
    """Whether its last plan did, if it has any."""

    def limited(self, obs_size: int, low: Tensor, high: Tensor) -> Self:
        self.obs_size, self.bounds = obs_size, (low, high)
        return self

    def reset(self) -> None:
        """Call at the start of each episode."""

    def state(self) -> dict[str, Tensor]:
        """What it carries from one step to the next, for `restore`."""
        return {}

    def restore(self, state: dict[str, Tensor]) -> None: ...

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
    """An actor-critic that is told tasks [tasks, task]. It acts alone, guides MPC, or learns.

    `obs_maps` [tasks, obs, obs] turn observations into those that it knows, and `action_maps` its actions into
    commands, both in [-1, 1].
    """

    bounds: tuple[Tensor, Tensor]

    def __init__(
        self, net: ActorCritic, tasks: Tensor, obs_maps: Tensor | None = None, action_maps: Tensor | None = None
    ) -> None:
        self.net, self.tasks, self.device = net, tasks[:, None], tasks.device
        if net.goal_scaler:  # the last entries are the goal's; until it is aimed, the average one
            self.tasks = torch.nn.functional.pad(self.tasks, (0, len(net.goal_scaler.mean)))
        self.obs_maps, self.action_maps = unless_identity(obs_maps), unless_identity(action_maps)
        self.obs_size, scaler = len(net.obs_scaler.mean), net.action_scaler
        self.bounds = scaler.mean - scaler.std, scaler.mean + scaler.std
        with torch.no_grad():
            self.actor = net.actor.weights()

    def decide(self, obs: Tensor) -> Tensor:
        return self.action(obs[:, None])[:, 0]

    def aiming(self, goals: Tensor) -> "Policy":
        """For goals [tasks, goal], if its net is told one."""
        if not (scaler := self.net.goal_scaler):
            return self
        own = copy(self)
        own.tasks = torch.cat([self.tasks[..., : -goals.shape[1]], scaler.clipped(goals)[:, None]], dim=-1)
        return own

    def inputs(self, obs: Tensor) -> Tensor:
        """What the networks are given, for obs [..., tasks, rows, obs]."""
        seen = obs if self.obs_maps is None else obs @ self.obs_maps
        return self.net.state(seen, self.tasks.expand(*obs.shape[:-1], -1))

    def command(self, action: Tensor) -> Tensor:
        """From the actor's action in [-1, 1] to what the system is sent."""
        action = action if self.action_maps is None else action @ self.action_maps
        return self.net.action_scaler.restore(action).clamp(*self.bounds)

    def with_noise(self, command: Tensor, noise: float, generator: torch.Generator) -> Tensor:
        """Of so many half ranges, and still within its bounds."""
        low, high = self.bounds
        drawn = torch.randn(command.shape, generator=generator, device=command.device)
        return torch.addcmul(command, drawn, high - low, value=noise / 2).clamp(low, high)

    def action(self, obs: Tensor) -> Tensor:
        """The policy's mode: [..., tasks, rows, obs] -> [..., tasks, rows, action]."""
        return self.command(self._mode(self.inputs(obs)))

    def value(self, obs: Tensor) -> Tensor:
        """[..., tasks, rows]: the lowest critic's value of following the policy, in units of reward."""
        state = self.inputs(obs)
        return self.net.q(state, self._mode(state)).amin(0) * self.net.reward_scale

    def _mode(self, state: Tensor) -> Tensor:
        return self.actor(state[None])[0, ..., : self.net.action_size].tanh()
