"""What is known of an environment before any learning: its scales, and what its family declares."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from ..data.logs import Transitions
from ..planners.actor_critic import ActorCritic
from ..planners.networks import Scaler
from ..planners.policy import Agent

AnyAgent = TypeVar("AnyAgent", bound=Agent)


class Domain(nn.Module):
    action_low: Tensor
    action_high: Tensor
    obs_low: Tensor
    obs_high: Tensor
    alive_low: Tensor
    alive_high: Tensor
    learns_termination: Tensor
    moving: Tensor
    obs_maps: Tensor  # [symmetries, obs, obs], the identity first
    action_maps: Tensor

    def __init__(self, obs_size: int, action_size: int, symmetries: int = 1) -> None:
        super().__init__()
        self.obs_size, self.action_size, self.symmetries = obs_size, action_size, symmetries
        self.obs, self.change = Scaler(obs_size), Scaler(obs_size)
        self.action, self.reward = Scaler(action_size), Scaler(1)
        for name, size in (("action", action_size), ("obs", obs_size), ("alive", obs_size)):
            self.register_buffer(f"{name}_low", torch.full((size,), -torch.inf))
            self.register_buffer(f"{name}_high", torch.full((size,), torch.inf))
        self.register_buffer("learns_termination", torch.tensor(False))
        self.register_buffer("moving", torch.ones(obs_size))
        self.register_buffer("obs_maps", torch.eye(obs_size).repeat(symmetries, 1, 1))
        self.register_buffer("action_maps", torch.eye(action_size).repeat(symmetries, 1, 1))

    @staticmethod
    def of(
        data: Transitions,
        generator: torch.Generator,
        action_bounds: tuple[Tensor, Tensor] | None = None,
        alive_between: Mapping[int, tuple[float, float]] | None = None,
        symmetries: Sequence[tuple[Tensor, Tensor]] = (),
    ) -> "Domain":
        """Scales come from a sample of `data`; so do the action bounds and the termination rule, if not given."""
        domain = Domain(data.obs.shape[1], data.action.shape[1], 1 + len(symmetries))
        for index, (obs_map, action_map) in enumerate(symmetries, start=1):
            domain.obs_maps[index], domain.action_maps[index] = obs_map, action_map
        domain.action_low, domain.action_high = action_bounds or (data.action.amin(0), data.action.amax(0))
        domain.action.span(domain.action_low, domain.action_high)
        for column, (low, high) in (alive_between or {}).items():
            domain.alive_low[column], domain.alive_high[column] = low, high
        domain.learns_termination.fill_(alive_between is None and bool(data.terminated.any()))

        sample = data.rows(torch.randint(data.size, (50_000,), generator=generator))
        domain.reward.fit(sample.reward[:, None])
        count = domain.symmetries
        sample = Transitions.join([domain.reflect(sample.rows(slice(i, None, count)), i) for i in range(count)])
        domain.obs.fit(sample.obs)
        domain.change.fit(sample.next_obs - sample.obs)
        domain.moving = (sample.next_obs != sample.obs).any(0).float()
        least, most = sample.next_obs.aminmax(dim=0)
        domain.obs_low, domain.obs_high = least - 2 * (most - least), most + 2 * (most - least)
        return domain

    @staticmethod
    def shaped_like(stored: Mapping[str, Tensor]) -> "Domain":
        symmetries, obs_size, _ = stored["obs_maps"].shape
        return Domain(obs_size, len(stored["action_low"]), symmetries)

    def new_policy(self, task_size: int, width: int, generator: torch.Generator, critics: int = 2) -> ActorCritic:
        net = ActorCritic(self.obs_size, task_size, self.action_size, width, generator, critics)
        net.obs_scaler.load_state_dict(self.obs.state_dict())
        net.action_scaler.load_state_dict(self.action.state_dict())
        net.reward_scale.copy_(self.reward.std[0])
        return net

    def limit(self, agent: AnyAgent) -> AnyAgent:
        """Has it check its observations, and keep its actions within their bounds."""
        return agent.limited(self.obs_size, self.action_low, self.action_high)

    def inputs(self, obs: Tensor, action: Tensor) -> Tensor:
        return torch.cat([self.obs.clipped(obs), self.action.forward(action)], dim=-1)

    def outcomes(self, rows: Transitions) -> Tensor:
        """The change of state, then the reward."""
        return torch.cat(
            [self.change.clipped(rows.next_obs - rows.obs), self.reward.clipped(rows.reward[..., None])], -1
        )

    def with_change(self, inputs: Tensor, change: Tensor) -> Tensor:
        """What a reward is predicted from."""
        return torch.cat([inputs.expand(*change.shape[:-1], -1), self.change.clipped(change)], dim=-1)

    def advance(self, obs: Tensor, change: Tensor) -> Tensor:
        """The next observation for a standardised change. Far outside the logs it is capped, to stay finite."""
        return torch.addcmul(obs, self.moving, self.change.restore(change)).clamp(self.obs_low, self.obs_high)

    @property
    def has_rewards(self) -> bool:
        """Logs without rewards hold zeros in their place."""
        return bool(self.reward.mean != 0 or self.reward.std != 1)

    @property
    def can_end(self) -> bool:
        return bool(self.learns_termination | self.alive_low.isfinite().any() | self.alive_high.isfinite().any())

    def terminated(self, next_obs: Tensor, logit: Tensor) -> Tensor:
        declared = ((next_obs <= self.alive_low) | (next_obs >= self.alive_high)).any(-1)
        return declared | (self.learns_termination & (logit > 0))

    def mirror(self, rows: Transitions, symmetries: Tensor) -> Transitions:
        """Apply one symmetry to each entry of the first axis."""
        if self.symmetries == 1:
            return rows

        def apply(matrices: Tensor, x: Tensor) -> Tensor:
            return (x.reshape(len(x), -1, x.shape[-1]) @ matrices.mT).view(x.shape)

        obs_maps = self.obs_maps[symmetries]
        return rows._replace(
            obs=apply(obs_maps, rows.obs),
            action=apply(self.action_maps[symmetries], rows.action),
            next_obs=apply(obs_maps, rows.next_obs),
        )

    def reflect(self, rows: Transitions, symmetry: int) -> Transitions:
        """With their rewards as they are, the rows are then those of the task's mirror image."""
        return self.mirror(rows.rows(None), torch.tensor([symmetry])).rows(0) if symmetry else rows
