"""From a context to a task: the encoder proposes, a fit through the frozen model improves on it, and the result is
judged against the tasks that the model was validated on."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from ..config import AdaptSettings
from ..data.logs import Transitions
from ..model.task_space import TaskSpace
from ..model.world import WorldModel

FIT_ROWS = 600  # a longer context is thinned evenly for the fit
TAIL = 4.0  # degrees of freedom of the Student-t errors: a missed contact must not drag the fit
NUDGE = 0.02
SCATTER, RESTARTS, REACH = 256, 8, 4.0  # starts tried, starts descended from, and how far out, in training spreads
MIN_DISTANCE = 0.1  # training tasks are a sample: the range reaches a little beyond their hull


class Novelty(NamedTuple):
    score: float
    """Above 1, the task is unlike those the model was validated on."""
    distance: float
    """From the training tasks' convex hull, in units of their spread."""
    misfit: float
    """The model's mean error on the context, in its own predicted standard deviations."""

    @property
    def out_of_depth(self) -> bool:
        return self.score > 1


class OODThresholds(NamedTuple):
    """The distance and the misfit that in-range tasks seldom exceed."""

    distance: float = MIN_DISTANCE
    misfit: float = 1.0

    @staticmethod
    def of(in_range: Sequence[Novelty]) -> "OODThresholds":
        _, distance, misfit = np.quantile(np.array(in_range), 0.9, axis=0)
        return OODThresholds(max(float(distance), MIN_DISTANCE), max(float(misfit), 1.0))

    def judge(self, distance: float, misfit: float) -> Novelty:
        return Novelty(float(np.hypot(distance / self.distance, misfit / self.misfit)) / 2**0.5, distance, misfit)


class TaskEstimate(NamedTuple):
    task: Tensor  # [size] in the task space
    fitted: bool
    """Whether the fit beat the encoder on held-out context, and was kept."""
    novelty: Novelty
    context: Transitions
    symmetry: int = 0
    """The one through which the task is best known; 0 is none."""
    mirrored: "TaskEstimate | None" = None
    """The estimate of the task as seen through that symmetry."""

    @property
    def acted_on(self) -> "TaskEstimate":
        return self.mirrored or self


@torch.no_grad()
def infer(
    world: WorldModel,
    space: TaskSpace,
    context: Transitions,
    settings: AdaptSettings,
    thresholds: OODThresholds,
    symmetry: int = 0,
) -> TaskEstimate:
    """If the task is out of distribution as seen through `symmetry`, the one that makes it least so is taken."""
    if not context.size:  # the average training task
        return TaskEstimate(torch.zeros_like(space.anchors[0]), False, Novelty(0, 0, 0), context)

    @cache
    def through(symmetry: int) -> TaskEstimate:
        return _infer(world, space, world.domain.reflect(context, symmetry), settings, thresholds)

    if settings.mirror and through(symmetry).novelty.out_of_depth:
        symmetry = min(range(world.domain.symmetries), key=lambda each: through(each).novelty.score)
    return through(0)._replace(symmetry=symmetry, mirrored=through(symmetry) if symmetry else None)


def _infer(
    world: WorldModel, space: TaskSpace, whole: Transitions, settings: AdaptSettings, thresholds: OODThresholds
) -> TaskEstimate:
    proposal = space.coordinates(world.encode(whole))
    context = whole.rows(slice(None, None, -(-whole.size // FIT_ROWS)))
    task, fitted = proposal, False
    if settings.fit and context.size >= 4:
        # Every fourth short block: neighbouring steps are too alike to check each other.
        held = torch.arange(context.size, device=task.device) // min(10, context.size // 4) % 4 == 3
        candidate = Fit(world, space, context.rows(~held), proposal, settings.prior).search()
        costs = Fit(world, space, context.rows(held), proposal, 0).costs(torch.stack([proposal, candidate]))
        if fitted := bool(costs[1] < costs[0]):
            task = Fit(world, space, context, candidate, settings.prior).gauss_newton(candidate[None], 2)
    misfit = Fit(world, space, context, task, 0).errors(task[None]).abs().mean().item()
    return TaskEstimate(task, fitted, thresholds.judge(space.distance(task), misfit), whole)


class Fit:
    """Robust least squares for a task's coordinates, with a Gaussian prior shaped like the training tasks."""

    def __init__(self, world: WorldModel, space: TaskSpace, rows: Transitions, start: Tensor, prior: float) -> None:
        self.world, self.space, self.rows, self.start = world, space, rows.rows(None), start
        self.precision = prior / (space.anchors.square().mean(0) + 1e-6)
        # Fixed at the start, or the fit could win by moving to where the model claims to know less.
        self.scale = world.variances(self.rows, space.z(start[None]), True).rsqrt().flatten(1)

    def errors(self, tasks: Tensor) -> Tensor:
        """[..., size] -> [..., rows * outputs]"""
        errors = self.world.errors(self.rows, self.space.z(tasks.flatten(0, -2)), True)
        return (errors.flatten(1) * self.scale).unflatten(0, tasks.shape[:-1])

    def costs(self, tasks: Tensor, width: Tensor | float = 1.0) -> Tensor:
        misfit = (TAIL + 1) * torch.log1p(self.errors(tasks).square() / (TAIL * width)).sum(-1)
        return (misfit + (self.precision * tasks.square()).sum(-1)).nan_to_num(torch.inf)

    def search(self) -> Tensor:
        """A goal can lie on any side of all that the context saw, so descend from the best of a wide scatter too."""
        starts = self.start[None]
        if self.world.structure.reward in ("goal", "free"):
            unit = SobolEngine(self.space.size).draw(SCATTER).to(starts.device)
            scatter = REACH * (2 * unit - 1) * self.space.anchors.square().mean(0).sqrt()
            starts = torch.cat([starts, scatter[self.costs(scatter).topk(RESTARTS, largest=False).indices]])
        return self.gauss_newton(starts, 12)

    def gauss_newton(self, tasks: Tensor, iterations: int) -> Tensor:
        """The best end of Gauss-Newton steps from each of tasks [starts, size], each with a short line search."""
        size, device = self.space.size, tasks.device
        nudges = torch.cat([tasks.new_zeros(1, size), NUDGE * torch.eye(size, device=device)])
        lengths = tasks.new_tensor([0, 0.3, 1, 2])[:, None]
        for _ in range(iterations):
            errors = self.errors(tasks[:, None] + nudges)
            error, slopes = errors[:, :1], (errors[:, 1:] - errors[:, :1]) / NUDGE
            # Far from the answer every row would count as an outlier, so the tails start as wide as the errors.
            width = error.square().median(-1, keepdim=True).values.clamp(min=1)
            weighted = slopes * (TAIL + 1) / (TAIL * width + error.square())
            curvature = weighted @ slopes.mT + torch.diag(self.precision + 1e-3)
            direction = torch.linalg.solve(curvature, (weighted * error).sum(-1) + self.precision * tasks)
            candidates = tasks[:, None] - lengths * direction[:, None]
            best = self.costs(candidates, width).argmin(1)
            before, tasks = tasks, candidates[torch.arange(len(tasks), device=device), best]
            if (tasks - before).norm(dim=-1).max() < NUDGE:
                break
        return tasks[self.costs(tasks).argmin()]
