"""A policy as it is wired to one task."""

from collections.abc import Sequence
from copy import deepcopy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..model.domain import Domain
from ..planners.actor_critic import ActorCritic
from ..planners.policy import Agent, Policy
from .inference import TaskEstimate

INVERSE_RIDGE = 0.01  # a motor weaker than about its root is given up


class Controller(NamedTuple):
    net: ActorCritic
    task: Tensor  # [size] what the policy is told of the task, which need not be the model's estimate
    obs_map: Tensor  # [obs, obs] from what is observed to the mirror image that the policy knows
    action_map: Tensor  # [action, action] from the policy's actions to commands
    unguided: bool = False
    """Planning without the policy does better."""

    @staticmethod
    def of(net: ActorCritic, domain: Domain, estimate: TaskEstimate, undo_faults: bool) -> "Controller":
        """With `undo_faults`, commands are those that have the effect which the policy means."""
        action_map, correction = torch.linalg.inv(domain.action_maps[estimate.symmetry]).T, estimate.acted_on.correction
        if undo_faults and correction:
            action_map = _inverse(correction.motors, domain.action.std) @ action_map
        return Controller(net, estimate.acted_on.task, domain.obs_maps[estimate.symmetry].T, action_map)


def _inverse(motors: Tensor, half_range: Tensor) -> Tensor:
    """Least squares, drawn to the identity where the map has no effect."""
    ridge, motors = INVERSE_RIDGE * torch.eye(len(motors)).to(motors), motors * half_range[:, None] / half_range
    inverse = torch.linalg.solve(motors @ motors.T + ridge, motors + ridge).T
    return inverse * half_range / half_range[:, None]


class WiredPolicy(Policy):
    """One controller for each task."""

    def __init__(self, controllers: Sequence[Controller], domain: Domain) -> None:
        nets, *parts, _ = zip(*controllers, strict=True)
        tasks, obs_maps, action_maps = map(torch.stack, parts)
        super().__init__(nets, tasks)
        self.obs_maps, self.action_maps = (_unless_identity(maps) for maps in (obs_maps, action_maps))
        self.low, self.high = domain.action_low, domain.action_high
        domain.limit(self)

    def action(self, obs: Tensor) -> Tensor:
        action = super().action(obs if self.obs_maps is None else obs @ self.obs_maps)
        return action if self.action_maps is None else (action @ self.action_maps).clamp(self.low, self.high)

    def value(self, obs: Tensor) -> Tensor:
        return super().value(obs if self.obs_maps is None else obs @ self.obs_maps)


def _unless_identity(maps: Tensor) -> Tensor | None:
    return None if (maps == torch.eye(maps.shape[-1]).to(maps)).all() else maps


class ExportedPolicy(nn.Module):
    """obs [..., obs] -> action [..., action], from plain layers that `torch.export` can store."""

    obs_map: Tensor
    action_map: Tensor
    task: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, controller: Controller, domain: Domain) -> None:
        super().__init__()
        net, layers = controller.net, list[nn.Module]()
        for weight, bias in net.actor.layers(net.actor.flat):
            layers += [linear := nn.Linear(1, 1, device="meta"), nn.ReLU()]
            linear.weight, linear.bias = (
                nn.Parameter(x.contiguous().clone(), False) for x in (weight[0].T, bias[0, 0])
            )
            linear.in_features, linear.out_features = weight.shape[1:]
        self.actor = nn.Sequential(*layers[:-1])
        self.obs_scaler, self.action_scaler = deepcopy(net.obs_scaler), deepcopy(net.action_scaler)
        for name in ("obs_map", "action_map", "task"):
            self.register_buffer(name, getattr(controller, name).contiguous().clone())
        self.register_buffer("low", domain.action_low.clone())
        self.register_buffer("high", domain.action_high.clone())

    def forward(self, obs: Tensor) -> Tensor:
        state = torch.cat([self.obs_scaler.clipped(obs @ self.obs_map), self.task.expand(*obs.shape[:-1], -1)], dim=-1)
        mode = self.actor(state)[..., : len(self.low)].tanh()
        return (self.action_scaler.restore(mode) @ self.action_map).clamp(self.low, self.high)


class EitherAgent(Agent):
    """`second` acts in the tasks that `mask` marks, and `first` in the others."""

    def __init__(self, first: Agent, second: Agent, mask: Sequence[bool]) -> None:
        self.first, self.second, self.device = first, second, first.device
        self.mask = torch.tensor(mask, device=self.device)[:, None]

    def reset(self) -> None:
        self.first.reset()
        self.second.reset()

    def decide(self, obs: Tensor) -> Tensor:
        return self.second.decide(obs).where(self.mask, self.first.decide(obs))
