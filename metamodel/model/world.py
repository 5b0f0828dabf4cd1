"""The meta-model: an encoder from a context to z, and an ensemble from (s, a, z) to (s', r).

Axes: obs and action are [members or 1, tasks, rows, dim] in the environment's units; z is [tasks, z].
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..config import ModelSettings
from ..data.logs import Transitions
from .domain import Domain
from .encoder import Encoder
from .heads import DynamicsForm, DynamicsHead, Gaussian, RewardForm, RewardHead
from .losses import dynamics_loss, reward_loss


class Structure(NamedTuple):
    """How the task enters each half of the decoder."""

    dynamics: DynamicsForm
    reward: RewardForm


class WorldModel(nn.Module):
    interval_scale: Tensor

    def __init__(
        self,
        domain: Domain,
        structure: Structure,
        settings: ModelSettings,
        generator: torch.Generator,
        attends: bool = False,
    ) -> None:
        super().__init__()
        self.domain, self.structure, self.members = domain, structure, settings.members
        inputs, z_size = domain.obs_size + domain.action_size, settings.z_size
        self.encoder = Encoder(domain, settings.encoder_width, z_size, generator, attends)
        sizes = [inputs, *[settings.width] * settings.depth, domain.obs_size]
        self.dynamics = DynamicsHead(structure.dynamics, self.members, sizes, z_size, generator)
        self.rewards = RewardHead(structure.reward, self.members, inputs + domain.obs_size, z_size, generator)
        self.register_buffer("interval_scale", torch.ones(()))
        self.dynamics.net.reduced = self.rewards.net.reduced = settings.precision == "auto"

    def encode(self, context: Transitions) -> Tensor:
        return self.encoder(self.domain, context)

    def change(self, obs: Tensor, action: Tensor, z: Tensor) -> tuple[Gaussian, Tensor]:
        """Each member's standardised change of state, and its logit of termination."""
        return self.dynamics(self.domain.inputs(obs, action), z)

    def reward(self, obs: Tensor, action: Tensor, next_obs: Tensor, z: Tensor) -> Gaussian:
        """Each member's standardised reward for a transition, real or predicted."""
        obs, action = (x.expand(*next_obs.shape[:-1], -1) for x in (obs, action))
        return self.rewards(self.domain.outcome_inputs(obs, action, next_obs), z)[0]

    def relabel(self, rows: Transitions, z: Tensor) -> Tensor:
        """[tasks, rows]: the rewards that logged rows [tasks or 1, rows] would have earned in other tasks."""
        reward = self.reward(rows.obs[None], rows.action[None], rows.next_obs[None], z).mean
        return self.domain.reward.restore(reward.mean(0)).expand(len(z), -1)

    def transplant(self, rows: Transitions, origin: Tensor, z: Tensor) -> Transitions:
        """Logged rows [tasks, rows] of the tasks `origin`, as they would have turned out in the tasks `z`.

        Only the difference between the two predictions is added to the next state, so most model error cancels.
        """
        if self.structure.dynamics != "shared":
            there, here = (self.change(rows.obs[None], rows.action[None], x)[0].mean.mean(0) for x in (z, origin))
            next_obs = rows.next_obs + (there - here) * self.domain.change.std * self.domain.moving
            logged = torch.where(rows.terminated, 1.0, -1.0)
            rows = rows._replace(next_obs=next_obs, terminated=self.domain.terminated(next_obs, logged))
        return rows._replace(reward=self.relabel(rows, z))

    def loss(self, rows: Transitions, z: Tensor, generator: torch.Generator) -> Tensor:
        """-log p(s', r | s, a, z) on [members, tasks, rows]: each member learns from rows of its own."""
        mirrored = self.domain.mirror(rows, self.domain.draw_maps(self.members, generator))
        return dynamics_loss(self.dynamics, self.domain, mirrored, z) + reward_loss(self.rewards, self.domain, rows, z)

    def errors(self, rows: Transitions, z: Tensor, task_parts_only: bool = False) -> Tensor:
        """The ensemble mean's standardised error on [tasks or 1, rows]: [tasks, rows, outputs].

        The outputs are the state's columns and then the reward; `task_parts_only` leaves out a half that is shared.
        """
        return _columns([target - part.mean.mean(0) for part, target in self._parts(rows, z, task_parts_only)], len(z))

    def residuals(self, rows: Transitions, z: Tensor, task_parts_only: bool = False) -> Gaussian:
        """`errors`, with the variance that the ensemble expects of them."""
        parts = self._parts(rows, z, task_parts_only)
        errors = [target - part.mean.mean(0) for part, target in parts]
        spreads = [(part.log_variance.exp().mean(0) + spread(part.mean)).log() for part, _ in parts]
        return Gaussian(_columns(errors, len(z)), _columns(spreads, len(z)))

    def _parts(self, rows: Transitions, z: Tensor, task_parts_only: bool) -> list[tuple[Gaussian, Tensor]]:
        obs, action, next_obs, parts = rows.obs[None], rows.action[None], rows.next_obs[None], []
        if not (task_parts_only and self.structure.dynamics == "shared"):
            parts.append((self.change(obs, action, z)[0], self.domain.change.clipped(rows.next_obs - rows.obs)))
        if not (task_parts_only and self.structure.reward == "shared" and parts):
            reward = Gaussian(*(x[..., None] for x in self.reward(obs, action, next_obs, z)))
            parts.append((reward, self.domain.reward(rows.reward[..., None])))
        return parts


def _columns(parts: list[Tensor], tasks: int) -> Tensor:
    return torch.cat([part.expand(tasks, -1, -1) for part in parts], dim=-1)


def spread(members: Tensor) -> Tensor:
    """The variance over the first axis. `Tensor.var` is many times slower along a short leading axis."""
    return (members - members.mean(0)).square().mean(0)
