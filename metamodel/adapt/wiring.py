"""Connect the policy to a task: what it is told of it, and how its actions become commands.

Reversed and coupled motors are undone on the way out. What no command can undo, a weak or a dead motor, it is told.
"""

from collections.abc import Sequence

import torch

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
