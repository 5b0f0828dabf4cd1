"""Connect the policy to a task: what it is told of it, and how its actions become commands.

Reversed and coupled motors are undone on the way out. What no command can undo, a weak or a dead motor, it is told.
"""

from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn

from ..model.estimate import TaskEstimate
from ..model.task_space import TaskSpace
from ..model.world import WorldModel
from ..planners.actor_critic import ActorCritic
from ..planners.policy import Policy

INVERSE_RIDGE = 0.05  # a motor weaker than about its root is not made up for by the others


def wired(
    net: ActorCritic, world: WorldModel, space: TaskSpace, estimates: Sequence[TaskEstimate], boldness: float = 1.0
) -> Policy:
    """It is told each task's coordinates, and then each motor's strength less 1."""
    domain, symmetries = world.domain, [estimate.symmetry for estimate in estimates]
    tasks, motors = torch.stack([each.task for each in estimates]), torch.stack([each.motors for each in estimates])
    units = domain.action.std[:, None] / domain.action.std  # from a map in the environment's units to half ranges
    motors = motors * units * (world.gains(space.z(tasks)) / world.gains(space.z(space.nominal)))[:, None]

    # Least squares, drawn to the identity where the map has no effect; then each action at its full size.
    ridge = INVERSE_RIDGE * torch.eye(domain.action_size).to(motors)
    undo = torch.linalg.solve(motors @ motors.mT + ridge, motors + ridge).mT
    undo = undo / undo.abs().amax(-1, keepdim=True).clamp(min=1e-6)
    strengths = boldness * (undo @ motors).diagonal(dim1=1, dim2=2)
    action_maps = undo / units @ torch.linalg.inv(domain.action_maps[symmetries]).mT
    told = torch.cat([tasks, strengths.clamp(0, 2) - 1], dim=1)
    return domain.limit(Policy(net, told, domain.obs_maps[symmetries].mT, action_maps, boldness))


class ExportedPolicy(nn.Module):
    """obs [..., obs] -> action [..., action] in one task, from plain layers that `torch.export` can store."""

    obs_map: Tensor
    action_map: Tensor
    task: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        net, layers, self.boldness = policy.net, list[nn.Module](), policy.boldness
        for weight, bias in net.actor.layers(net.actor.flat):
            layers += [linear := nn.Linear(weight.shape[1], weight.shape[2], device="meta"), nn.ReLU()]
            linear.weight = nn.Parameter(weight[0].T.contiguous().clone(), requires_grad=False)
            linear.bias = nn.Parameter(bias[0, 0].clone(), requires_grad=False)
        self.actor = nn.Sequential(*layers[:-1])
        self.obs_scaler, self.action_scaler = deepcopy(net.obs_scaler), deepcopy(net.action_scaler)
        buffers = {"task": policy.tasks[0, 0], "low": policy.low, "high": policy.high}
        for name, maps, like in (
            ("obs", policy.obs_maps, net.obs_scaler),
            ("action", policy.action_maps, net.action_scaler),
        ):
            buffers[f"{name}_map"] = torch.ones_like(like.mean).diag() if maps is None else maps[0]
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor.contiguous().clone())

    def forward(self, obs: Tensor) -> Tensor:
        state = torch.cat([self.obs_scaler.clipped(obs @ self.obs_map), self.task.expand(*obs.shape[:-1], -1)], dim=-1)
        mode = self.actor(state)[..., : len(self.low)].tanh()
        command = (self.action_scaler.restore(mode) @ self.action_map).clamp(self.low, self.high)
        return torch.zeros_like(self.low).clamp(self.low, self.high).lerp(command, self.boldness)
