"""What is known of an environment before any learning: its state's layout, its scales, and what its family declares."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from ..data.history import Layout
from ..data.logs import Transitions
from ..planners.actor_critic import ActorCritic
from ..planners.networks import Scaler
from ..planners.policy import Agent

AnyAgent = TypeVar("AnyAgent", bound=Agent)
SAMPLE, SAMPLED_NUMBERS = 50_000, 20_000_000  # at most, of the rows that scales are taken from and of their states
WILDEST = 1e3  # standard deviations of a change that is learned from: its square must leave room for other rows


class Domain(nn.Module):
    """`obs` is a whole state, `obs_size` wide. Changes, and all else that is predicted, are `layout.observed` wide."""

    action_low: Tensor
    action_high: Tensor
    alive_low: Tensor
    alive_high: Tensor
    learns_termination: Tensor
    moving: Tensor
    obs_maps: Tensor  # [symmetries, obs, obs], the identity first
    action_maps: Tensor

    def __init__(self, layout: Layout, symmetries: int = 1) -> None:
        super().__init__()
        self.layout, self.obs_size, self.action_size, self.symmetries = layout, layout.size, layout.action, symmetries
        self.obs = Scaler(layout.size, layout.differences() if layout.history else None)
        self.change, self.action, self.reward = Scaler(layout.observed), Scaler(layout.action), Scaler(1)
        for name, size in (("action", layout.action), ("alive", layout.size)):
            self.register_buffer(f"{name}_low", torch.full((size,), -torch.inf))
            self.register_buffer(f"{name}_high", torch.full((size,), torch.inf))
        self.register_buffer("learns_termination", torch.tensor(False))
        self.register_buffer("moving", torch.ones(layout.observed))
        self.register_buffer("obs_maps", torch.eye(layout.size).repeat(symmetries, 1, 1))
        self.register_buffer("action_maps", torch.eye(layout.action).repeat(symmetries, 1, 1))

    @staticmethod
    def of(
        data: Transitions,
        generator: torch.Generator,
        action_bounds: tuple[Tensor, Tensor] | None = None,
        alive_between: Mapping[int, tuple[float, float]] | None = None,
        symmetries: Sequence[tuple[Tensor, Tensor]] = (),
        layout: Layout | None = None,
    ) -> "Domain":
        """Scales come from `data`; so do the action bounds and the termination rule, if not given."""
        domain = Domain(layout or Layout(data.obs.shape[1], data.action.shape[1]), 1 + len(symmetries))
        for index, (obs_map, action_map) in enumerate(symmetries, start=1):
            domain.obs_maps[index], domain.action_maps[index] = obs_map, action_map
        domain.action_low, domain.action_high = action_bounds or (data.action.amin(0), data.action.amax(0))
        domain.action.span(domain.action_low, domain.action_high)
        for column, (low, high) in (alive_between or {}).items():
            domain.alive_low[column], domain.alive_high[column] = low, high
        domain.learns_termination.fill_(alive_between is None and bool(data.terminated.any()))
        domain.reward.fit(data.reward[:, None])

        # With each column's largest change, since a sample may miss a column that seldom moves.
        columns = range(domain.layout.observed)
        largest = torch.stack([(data.next_obs[:, each] - data.obs[:, each]).abs().argmax() for each in columns])
        drawn = torch.randint(data.size, (min(SAMPLE, SAMPLED_NUMBERS // domain.obs_size),), generator=generator)
        sample = data.rows(torch.cat([drawn, largest]))
        count = domain.symmetries
        sample = Transitions.join([domain.reflect(sample.rows(slice(i, None, count)), i) for i in range(count)])
        change = domain.observed(sample.next_obs - sample.obs)
        domain.obs.fit(sample.obs)
        domain.change.fit(change)
        domain.moving = (change != 0).any(0).float()
        return domain

    @staticmethod
    def shaped_like(stored: Mapping[str, Tensor], history: int = 0) -> "Domain":
        (symmetries, size, _), observed, action = (
            stored["obs_maps"].shape,
            len(stored["moving"]),
            len(stored["action_low"]),
        )
        present = (size - history * action) // (history + 1)
        return Domain(Layout(observed, action, present - observed, history), symmetries)

    def new_policy(self, task_size: int, width: int, generator: torch.Generator, critics: int = 2) -> ActorCritic:
        net = ActorCritic(self.obs_size, task_size, self.action_size, width, generator, critics)
        net.obs_scaler = Scaler(self.obs_size, self.obs.mixing)
        net.obs_scaler.load_state_dict(self.obs.state_dict())
        net.action_scaler.load_state_dict(self.action.state_dict())
        net.reward_scale.copy_(self.reward.std[0])
        return net

    def limit(self, agent: AnyAgent) -> AnyAgent:
        """Has it check its observations, and keep its actions within their bounds."""
        return agent.limited(self.layout.observed, self.action_low, self.action_high)

    def observed(self, state: Tensor) -> Tensor:
        return state if self.layout.is_plain else state[..., : self.layout.observed]

    def inputs(self, obs: Tensor, action: Tensor, motors: Tensor | None = None) -> Tensor:
        """Standardised. Actions run from -1 to 1, and then pass through any `motors` [..., action, action]."""
        action = self.action.forward(action)
        return side_by_side(self.obs.clipped(obs), action if motors is None else action @ motors)

    @property
    def unit_action_maps(self) -> Tensor:
        """[symmetries, action, action] that multiply standardised actions from the right."""
        return self.action_maps.mT * self.action.std[:, None] / self.action.std

    def target(self, difference: Tensor) -> Tensor:
        """The standardised change, from the difference of two states. An impact keeps its size."""
        return self.change.forward(self.observed(difference)).clamp(-WILDEST, WILDEST)

    def outcomes(self, rows: Transitions) -> Tensor:
        """The change of state, then the reward, as a network's inputs."""
        change = self.change.clipped(self.observed(rows.next_obs - rows.obs))
        return torch.cat([change, self.reward.clipped(rows.reward[..., None])], dim=-1)

    def with_change(self, inputs: Tensor, difference: Tensor) -> Tensor:
        """What a reward is predicted from."""
        return side_by_side(inputs, self.change.clipped(self.observed(difference)))

    def advance(self, obs: Tensor, action: Tensor, change: Tensor, exogenous: Tensor | None = None) -> Tensor:
        """The next state for a standardised change. Its `exogenous` inputs are held if they are not given."""
        layout, readings = self.layout, torch.addcmul(self.observed(obs), self.moving, self.change.restore(change))
        if layout.exogenous:
            exogenous = obs[..., layout.observed : layout.present] if exogenous is None else exogenous
            readings = side_by_side(readings, exogenous)
        return layout.shifted(obs, action, readings)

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


def common_rows(*parts: Tensor) -> torch.Size:
    """The leading shape that they broadcast to. `torch.broadcast_shapes` takes half a second on its first call."""
    return torch.broadcast_tensors(*(part[..., :0] for part in parts))[0].shape[:-1]


def side_by_side(*parts: Tensor) -> Tensor:
    """Joins the columns of tensors whose rows broadcast."""
    if any(part.shape[:-1] != parts[0].shape[:-1] for part in parts):
        shape = common_rows(*parts)
        parts = tuple(part.expand(*shape, -1) for part in parts)
    return torch.cat(parts, dim=-1)
