"""Tasks: their coordinates, what is believed of one, and what a policy is told of it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor, nn

from ..data.logs import Transitions
from ..planners.actor_critic import ActorCritic
from ..planners.networks import in_float32
from ..planners.policy import Policy
from .residual import Residual
from .world import WorldModel

MIN_SHARE = 0.01  # of the variance between tasks, for a direction to be kept
NUDGE = 0.02  # of a standardised number, in a finite difference
MARGIN = 1.1  # on the most that in-range tasks show of each sign of novelty
INVERSE_RIDGE = 0.05  # a motor weaker than about its root is not made up for by the others


class OutOfDepthWarning(UserWarning):
    """The context is unlike the tasks that the model was validated on."""


class Novelty(NamedTuple):
    score: float
    """Above 1, the task is unlike those the model was validated on."""
    distance: float
    """From the training tasks' convex hull, in units of their spread."""
    misfit: float
    """The model's mean error on the context, before any residual, in its own predicted standard deviations."""

    @property
    def out_of_depth(self) -> bool:
        return self.score > 1


class TaskEstimate(NamedTuple):
    """The task, the motors and the residual are those of the task's image under `symmetry`."""

    task: Tensor  # [size] in the task space
    motors: Tensor  # [action, action] from commands to the actions that the model knows, both from -1 to 1
    unmirrored: Tensor  # [size] the task as it is seen through no symmetry
    residual: Residual | None = None
    symmetry: int = 0
    """The one through which the task is best known; 0 is none."""
    rows: int = 0
    """Of the context."""
    inherited: int = 0
    """Rows from before a change that left z as it was. They hold z back as their own would."""
    novelty: Novelty = Novelty(0, 0, 0)
    explained: bool = False
    """Whether, on blocks of the context that the residual did not see, its misfit is familiar and its free run beats
    that of "nothing changes". With no context, nothing has been explained."""
    has_familiar_image: bool = False

    @staticmethod
    def of(task: Tensor, action_size: int) -> "TaskEstimate":
        return TaskEstimate(task, torch.eye(action_size).to(task), task)

    @staticmethod
    def restored(fields: dict[str, Any]) -> "TaskEstimate":
        """From nested dicts."""
        residual, novelty = fields["residual"] and Residual(**fields["residual"]), Novelty(**fields["novelty"])
        return TaskEstimate(**fields)._replace(residual=residual, novelty=novelty)

    @property
    def is_familiar(self) -> bool:
        """To an agent, which acts through the symmetry. `novelty` is that of the task itself."""
        return self.has_familiar_image or not self.novelty.out_of_depth

    @property
    def fault(self) -> float:
        """The motor map's largest departure from the identity."""
        return (self.motors - torch.eye(len(self.motors)).to(self.motors)).abs().max().item()

    def warning(self) -> OutOfDepthWarning:
        verdict = "explains the context" if self.explained else "still does not explain the context"
        return OutOfDepthWarning(
            f"this task is unlike the training tasks (novelty {self.novelty.score:.1f}, familiar up to 1); "
            f"the corrected model {verdict}"
        )


class Thresholds(NamedTuple):
    """What in-range tasks seldom exceed. The defaults are the least that they can be."""

    distance: float = 0.1  # training tasks are a sample: the range reaches a little beyond their hull
    misfit: float = 1.0
    fault: float = 0.3

    @staticmethod
    def of(in_range: Sequence[TaskEstimate]) -> "Thresholds":
        signs = [(each.novelty.distance, each.novelty.misfit, each.fault) for each in in_range]
        most = MARGIN * np.quantile(signs, 0.95, axis=0)
        return Thresholds(*np.maximum(most, Thresholds()).tolist())

    def judge(self, distance: float, misfit: float, fault: float = 0.0) -> Novelty:
        return Novelty(max(distance / self.distance, misfit / self.misfit, fault / self.fault), distance, misfit)


class TaskSpace(nn.Module):
    """The few directions of z that change the model's predictions.

    Most directions of z do nothing in the decoder, and the encoder fills them with traces of behaviour. Fitting,
    imagining and the policy therefore work in the principal components of the training tasks' z, measured by their
    effect on predictions. The training tasks lie around the origin at a root-mean-square radius of 1.
    """

    centre: Tensor  # [z]
    projection: Tensor  # [z, size]
    basis: Tensor  # [size, z]
    anchors: Tensor  # [training tasks, size]
    nominal: Tensor  # [size] the average task; or, where z sets the motors' gains, the one in which all are sound

    def __init__(self, z_size: int, size: int, tasks: int) -> None:
        super().__init__()
        self.size = size
        shapes = {"centre": (z_size,), "projection": (z_size, size), "basis": (size, z_size), "anchors": (tasks, size)}
        for name, shape in (shapes | {"nominal": (size,)}).items():
            self.register_buffer(name, torch.zeros(shape))

    @staticmethod
    @torch.no_grad()
    def of(world: WorldModel, z: Tensor, rows: Transitions) -> "TaskSpace":
        """From the training tasks' z [tasks, z] and some rows [tasks, rows] of each."""
        metric = torch.stack([_metric(world, own, rows.rows(task)) for task, own in enumerate(z)]).mean(0).double()
        strengths, axes = torch.linalg.eigh(metric)
        root = axes * (strengths.clamp(min=0) + 1e-9 * strengths.max() + 1e-12).sqrt()
        centred = torch.cat([z - z.mean(0), _nominal(world, z)[None]]).double()
        _, spreads, directions = torch.linalg.svd(centred @ root, full_matrices=False)
        size = max(1, int((spreads.square() > MIN_SHARE * spreads.square().sum()).sum()))
        projection = root @ directions[:size].T * len(z) ** 0.5 / spreads[:size].norm().clamp(min=1e-12)

        space = TaskSpace(z.shape[1], size, len(z)).to(z.device)
        space.centre.copy_(z.mean(0))
        space.projection.copy_(projection)
        space.anchors.copy_(centred[:-1] @ projection)
        space.nominal.copy_(centred[-1] @ projection)
        space.basis.copy_(torch.linalg.pinv(centred @ projection) @ centred)
        return space

    @property
    def variances(self) -> Tensor:
        """[size] of a Gaussian prior round the origin."""
        return self.anchors.square().mean(0) + self.nominal.square() + 1e-6

    def coordinates(self, z: Tensor) -> Tensor:
        return (z - self.centre) @ self.projection

    def z(self, coordinates: Tensor) -> Tensor:
        return self.centre + coordinates @ self.basis

    def directions(self, members: int) -> Tensor:
        """[members, 1, z] ways to be wrong about a task, as far apart as the training tasks are. Their mean is 0."""
        draws = torch.randn(members, 1, self.size, generator=torch.Generator().manual_seed(0)).to(self.basis)
        draws = (draws - draws.mean(0)) * self.variances.sqrt()
        return draws / draws.square().sum(-1).mean().sqrt() @ self.basis

    def imagine(self, near: Tensor, noise: float, extrapolation: float, generator: torch.Generator) -> Tensor:
        """An imagined task for each training task in `near`: noised and, with `extrapolation`, first moved
        part of the way to another training task and then up to that far in a random direction."""
        count, device = len(near), near.device
        tasks = self.anchors[near]
        jitter, direction = torch.randn(2, count, self.size, generator=generator, device=device)
        if extrapolation:
            mix, reach = torch.rand(2, count, 1, generator=generator, device=device)
            others = self.anchors[torch.randint(len(self.anchors), (count,), generator=generator, device=device)]
            tasks = tasks.lerp(others, mix / 2) + extrapolation * reach * nn.functional.normalize(direction, dim=-1)
        return tasks + noise * jitter / self.size**0.5

    def distance(self, task: Tensor) -> float:
        """From the convex hull of the training tasks."""
        offsets = (self.anchors - task).double().nan_to_num().numpy(force=True).T
        # Weights of the corners that are asked to sum to 1 come out in the right proportions, whatever their sum.
        weights = nnls(np.vstack([offsets, np.ones(len(self.anchors))]), np.eye(self.size + 1)[-1])[0]
        return float(np.linalg.norm(offsets @ weights) / weights.sum())


def wired(net: ActorCritic, world: WorldModel, space: TaskSpace, estimates: Sequence[TaskEstimate]) -> Policy:
    """The policy in some tasks. Reversed and coupled motors are undone between its actions and the commands. It is told
    each task's coordinates, and what no command can undo: each motor's strength, less 1."""
    domain, symmetries = world.domain, [estimate.symmetry for estimate in estimates]
    tasks, motors = torch.stack([each.task for each in estimates]), torch.stack([each.motors for each in estimates])
    motors = motors * (world.gains(space.z(tasks)) / world.gains(space.z(space.nominal)))[:, None]

    # Least squares, drawn to the identity where the map has no effect; then each action at its full size.
    ridge = INVERSE_RIDGE * torch.eye(domain.action_size).to(motors)
    undo = torch.linalg.solve(motors @ motors.mT + ridge, motors + ridge).mT
    undo = undo / undo.abs().amax(-1, keepdim=True).clamp(min=1e-6)
    strengths = (undo @ motors).diagonal(dim1=1, dim2=2)
    action_maps = undo @ torch.linalg.inv(domain.unit_action_maps[symmetries])
    told = torch.cat([tasks, strengths.clamp(0, 2) - 1], dim=1)
    return domain.limit(Policy(net, told, domain.obs_maps[symmetries].mT, action_maps))


def _nominal(world: WorldModel, z: Tensor) -> Tensor:
    """Less the mean of the training tasks' z."""
    if world.structure.dynamics != "motors":
        return torch.zeros_like(z[0])
    gains = world.gains(z)
    strongest = gains.gather(0, gains.abs().argmax(0, keepdim=True))[0]
    return (strongest - gains.mean(0)) @ torch.linalg.pinv(world.dynamics.gain)


@in_float32()
def _metric(world: WorldModel, z: Tensor, rows: Transitions) -> Tensor:
    """J^T J, with J the slope of the standardised predictions along z."""
    nudged = torch.cat([z[None], z + NUDGE * torch.eye(len(z), device=z.device)])
    errors = world.at(nudged).fit(rows.rows(None)).errors.flatten(1).expand(len(nudged), -1)
    slopes = (errors[1:] - errors[0]) / NUDGE
    return slopes @ slopes.T / slopes.shape[1]
