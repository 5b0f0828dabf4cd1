"""What every planner looks like from outside."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .actor_critic import ActorCritic


class Agent:
    """Subclasses write `decide`, for a batch of tasks."""

    device: torch.device

    def reset(self) -> None:
        """Call at the start of each episode."""

    def act(self, obs: ArrayLike | Tensor) -> np.ndarray:
        """The action for one observation [obs], or one action a task for [tasks, obs]."""
        batch = obs if isinstance(obs, Tensor) else torch.from_numpy(np.array(obs, dtype=np.float32))
        with torch.inference_mode():
            action = self.decide(torch.atleast_2d(batch.to(self.device, torch.float32))).cpu().numpy()
        return action[0] if batch.ndim == 1 else action

    def decide(self, obs: Tensor) -> Tensor:
        raise NotImplementedError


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
        return self.tasks[:, None].expand(*self._checked(obs).shape[:-1], -1)

    def _checked(self, obs: Tensor) -> Tensor:
        if obs.shape[-1] != self.obs_size:
            raise ValueError(f"an observation has {self.obs_size} numbers, not {obs.shape[-1]}")
        return obs
