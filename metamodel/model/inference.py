"""From a context to a task: the encoder proposes, and a fit through the frozen model improves on it."""

from functools import cache

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from ..config import AdaptSettings
from ..data.logs import Transitions
from .belief import Belief, Familiar
from .task_space import TaskSpace
from .world import WorldModel

FIT_ROWS = 600  # a longer context is thinned evenly for the fit
TAIL = 4.0  # degrees of freedom of the Student-t errors: a missed contact must not drag the fit
NUDGE = 0.02
SCATTER, RESTARTS, REACH = 256, 8, 4.0  # starts tried, starts descended from, and how far out, in training spreads


@torch.no_grad()
def infer(
    world: WorldModel,
    space: TaskSpace,
    context: Transitions,
    settings: AdaptSettings,
    familiar: Familiar,
    frame: int = 0,
) -> Belief:
    """If the task is unfamiliar as seen through the symmetry `frame`, the one that makes it most familiar is taken."""

    @cache
    def through(frame: int) -> Belief:
        return _infer(world, space, world.domain.reflect(context, frame), settings, familiar)

    if settings.mirror and through(frame).novelty.out_of_depth:
        frame = min(range(world.domain.symmetries), key=lambda each: through(each).novelty.score)
    return through(0)._replace(frame=frame, image=through(frame) if frame else None)


def _infer(
    world: WorldModel, space: TaskSpace, whole: Transitions, settings: AdaptSettings, familiar: Familiar
) -> Belief:
    proposal = space.coordinates(world.encode(whole))
    context = whole.rows(slice(None, None, -(-whole.size // FIT_ROWS)))
    task, fitted = proposal, False
    if settings.fit and context.size >= 4:
        # Every fourth short block: neighbouring steps are too alike to check each other.
        held = torch.arange(context.size, device=task.device) // min(10, context.size // 4) % 4 == 3
        candidate = Fit(world, space, context.rows(~held), proposal, settings.prior).search()
        costs = Fit(world, space, context.rows(held), proposal, 0).costs(torch.stack([proposal, candidate]))
        if fitted := bool(costs[1] < costs[0]):
            task = Fit(world, space, context, candidate, settings.prior).descend(candidate[None], 2)
    errors = world.residuals(context.rows(None), space.z(task[None]), task_parts_only=True)
    misfit = (errors.mean.abs() * torch.exp(-0.5 * errors.log_variance)).mean().item()
    return Belief(task, fitted, familiar.judge(space.distance(task), misfit), whole)


class Fit:
    """Robust least squares for a task's coordinates, with a Gaussian prior shaped like the training tasks."""

    def __init__(self, world: WorldModel, space: TaskSpace, rows: Transitions, start: Tensor, prior: float) -> None:
        self.world, self.space, self.rows, self.start = world, space, rows.rows(None), start
        self.precision = prior / (space.anchors.square().mean(0) + 1e-6)
        # Fixed at the start, or the fit could win by moving to where the model claims to know less.
        self.scale = torch.exp(-0.5 * world.residuals(self.rows, space.z(start[None]), True).log_variance).flatten(1)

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
        return self.descend(starts, 12)

    def descend(self, tasks: Tensor, iterations: int) -> Tensor:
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
