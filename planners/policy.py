"""What every planner looks like from outside, and the simplest one: a task-conditioned policy with its critics."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from .checks import finite_copy, torch_defaults
from .networks import Scaler, StackedMLP, Weights
from .settings import MetamodelError

VALUE_SCALE = 10.0  # values are sums of many rewards; this spares the critics a slow climb
LOG_STD_FLOOR, LOG_STD_SPAN = -5.0, 5.5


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


class ActorCritic(nn.Module):
    """A tanh-Gaussian policy and two critics. A state is the standardised observation, then the task."""

    reward_scale: Tensor
    log_temperature: Tensor

    def __init__(self, obs_size: int, task_size: int, action_size: int, width: int, generator: torch.Generator) -> None:
        super().__init__()
        self.obs_scaler, self.action_scaler = Scaler(obs_size), Scaler(action_size)
        self.register_buffer("reward_scale", torch.ones(()))
        self.register_buffer("log_temperature", torch.tensor(0.1).log())
        state_size = obs_size + task_size
        self.actor = StackedMLP(1, [state_size, width, width, 2 * action_size], generator)
        self.critics = StackedMLP(2, [state_size + action_size, width, width, 1], generator, layer_norm=True)
        self.requires_grad_(False)

    def state(self, obs: Tensor, task: Tensor) -> Tensor:
        return torch.cat([self.obs_scaler.clipped(obs), task], dim=-1)

    def gaussian(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Mean and log standard deviation of the action before its tanh."""
        mean, raw = self.run_actor(state).chunk(2, dim=-1)
        return mean, torch.sigmoid(raw + 1.3) * LOG_STD_SPAN + LOG_STD_FLOOR

    def q(self, state: Tensor, action: Tensor, critics: Weights | None = None) -> Tensor:
        """[2, ...] for actions in [-1, 1], in units of `reward_scale`."""
        return VALUE_SCALE * self.run_critics(torch.cat([state, action], dim=-1), critics or self.critics.weights())

    def run_actor(self, state: Tensor) -> Tensor:
        return self.actor(state[None]).squeeze(0)

    def run_critics(self, inputs: Tensor, critics: Weights) -> Tensor:
        return critics(inputs[None]).squeeze(-1)

    def act(self, obs: Tensor, task: Tensor, noise: Tensor | None = None) -> Tensor:
        """[..., action]: the policy's mode, or its sample for standard normal `noise`."""
        mean, log_std = self.gaussian(self.state(obs, task))
        return self.action_scaler.restore(torch.tanh(mean if noise is None else mean + log_std.exp() * noise))

    def mode(self, obs: Tensor, task: Tensor, actor: Weights) -> Tensor:
        """`act` without noise, for a caller that takes many steps and keeps `self.actor.weights()`."""
        out = actor(self.state(obs, task)[None])
        return self.action_scaler.restore(out[0, ..., : out.shape[-1] // 2].tanh())

    def value(self, obs: Tensor, task: Tensor) -> Tensor:
        """[...]: the lower critic's value of following the policy, in units of reward."""
        state = self.state(obs, task)
        return self.q(state, self.gaussian(state)[0].tanh()).amin(0) * self.reward_scale


class Policy(Agent):
    """Acts alone, or guides MPC. For tasks [tasks, task] it has one actor-critic, or one for each."""

    def __init__(self, nets: Sequence[ActorCritic], tasks: Tensor) -> None:
        self.nets = nets[:1] if all(net is nets[0] for net in nets) else nets
        self.tasks, self.device, self.obs_size = tasks, tasks.device, len(nets[0].obs_scaler.mean)
        with torch.no_grad():
            self.actors = [net.actor.weights() for net in self.nets]

    def decide(self, obs: Tensor) -> Tensor:
        return self.action(obs[:, None])[:, 0]

    def action(self, obs: Tensor) -> Tensor:
        """[..., tasks, rows, obs] -> [..., tasks, rows, action]"""
        if len(self.nets) == 1:
            return self.nets[0].mode(obs, self._tasks_of(obs), self.actors[0])
        shares = zip(self._shares(obs), self.actors, strict=True)
        return torch.cat([net.mode(own, task, actor) for (net, own, task), actor in shares], dim=-3)

    def value(self, obs: Tensor) -> Tensor:
        return torch.cat([net.value(*inputs) for net, *inputs in self._shares(obs)], dim=-2)

    def _shares(self, obs: Tensor) -> Iterator[tuple[ActorCritic, Tensor, Tensor]]:
        return zip(self.nets, *(x.chunk(len(self.nets), dim=-3) for x in (obs, self._tasks_of(obs))), strict=True)

    def _tasks_of(self, obs: Tensor) -> Tensor:
        return self.tasks[:, None].expand(*obs.shape[:-1], -1)
