"""The meta-model's step, with all that depends on the weights and z alone worked out beforehand.

A planner takes many small steps, whose cost is the number of tensor operations. Axes here are
[members or 1, tasks * rows, dim], with each task's rows together.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..planners.networks import CLIP
from .heads import Gaussian, beside
from .world import WorldModel


class Outcome(NamedTuple):
    """Of each member."""

    next_obs: Tensor
    reward: Tensor  # [members, rows, 1]
    logit: Tensor  # [members, rows, 1] of termination
    change: Tensor  # the mean change of state, standardised


class Folded:
    """Gives what `WorldModel.change` and `reward` give, for the first `members` members in the tasks `z`."""

    @torch.no_grad()
    def __init__(self, world: WorldModel, z: Tensor, members: int) -> None:
        domain, self.z, self.members = world.domain, z, slice(members)
        self.head, self.beside = world.rewards, [head.form == "free" for head in (world.dynamics, world.rewards)]
        self.dynamics, self.rewards = (head.net.weights(self.members).copy() for head in (world.dynamics, self.head))
        self.gain, self.task = world.dynamics.task_gain(z, self.members), self.head.task_vector(z, self.members)
        if self.gain is not None and len(z) == 1:
            self.dynamics, self.gain = self.dynamics.gained(self.gain), None
        self.linear = F.pad(self.head.linear[self.members, 0], (1, 0))  # the variance has no linear part

        self.centre = torch.cat([domain.obs.mean, domain.action.mean])
        self.spread = torch.cat([domain.obs.std, domain.action.std])
        limit = F.pad(torch.full_like(domain.obs.mean, CLIP), (0, domain.action_size), value=torch.inf)
        self.input_range, self.obs_range = (-limit, limit), (domain.obs_low, domain.obs_high)
        self.change_scale, self.moving = (domain.change.mean, domain.change.std), domain.moving
        self.reward_scale, self.parts = (domain.reward.mean, domain.reward.std), [domain.obs_size] * 2 + [1]

    def step(self, obs: Tensor, action: Tensor, sample: bool, generator: torch.Generator | None) -> Outcome:
        x = ((torch.cat([obs, action], dim=-1) - self.centre) / self.spread).clamp(*self.input_range)
        change, raw, logit = self._dynamics(x).split_with_sizes(self.parts, dim=-1)
        drawn = Gaussian.bounded(change, raw).sample(generator) if sample else change
        mean, std = self.change_scale
        next_obs = torch.addcmul(obs, self.moving, torch.addcmul(mean, drawn, std)).clamp(*self.obs_range)

        moved = ((next_obs - obs - mean) / std).clamp(-CLIP, CLIP)
        reward, raw = self._reward(torch.cat([x.expand(moved.shape[0], -1, -1), moved], dim=-1))
        reward = Gaussian.bounded(reward, raw).sample(generator) if sample else reward
        return Outcome(next_obs, torch.addcmul(self.reward_scale[0], reward, self.reward_scale[1]), logit, change)

    def _dynamics(self, x: Tensor) -> Tensor:
        x = beside(self.by_task(x), self.z).flatten(1, 2) if self.beside[0] else x
        if self.gain is None:
            return self.dynamics.run(x)
        return self.dynamics.scaled_run(x, self.gain, (len(self.z), x.shape[1] // len(self.z)))

    def _reward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = beside(self.by_task(x), self.z).flatten(1, 2) if self.beside[1] else x
        out = torch.baddbmm(self.rewards.run(x), x, self.linear)
        raw, reward, phi = out.split_with_sizes([1, 1, out.shape[-1] - 2], dim=-1)
        if self.task is not None:
            reward = reward + self.head.earned(self.by_task(phi), self.task, self.members).view_as(reward)
        return reward, raw

    def by_task(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (len(self.z), x.shape[1] // len(self.z)))
