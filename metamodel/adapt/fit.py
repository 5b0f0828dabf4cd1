"""Gauss-Newton through the frozen model, for a task's coordinates and for its motor map."""

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from ..data.logs import Transitions
from ..model.task_space import TaskSpace
from ..model.world import WorldModel

TAIL = 4.0  # degrees of freedom of the Student-t errors: a missed contact must not drag the fit
NUDGE, ACTION_NUDGE = 0.02, 0.15  # an action's passes through hidden layers, which may round to bfloat16
SCATTER, RESTARTS, REACH = 256, 8, 4.0  # starts tried, starts descended from, and how far out, in training spreads
# The motor map's prior has heavy tails, and sharp peaks where a motor is sound, dead or reversed, and not coupled.
PEAK, GAIN_WEIGHT, COUPLING_WEIGHT = 0.05, 2.0, 12.0
# The share of each row's error that is taken off the next (Cochrane and Orcutt, 1949). A robot stuck in a pose that
# the model does not know has the same error row after row, which would pass for a weak motor.
CARRIED = 0.8


def student_cost(errors: Tensor, width: Tensor | float = 1.0) -> Tensor:
    return (TAIL + 1) * torch.log1p(errors.square() / (TAIL * width))


def _tails(errors: Tensor) -> tuple[Tensor, Tensor]:
    """Far from the answer every row would count as an outlier, so the tails start as wide as the errors.
    That width, and each error's weight in least squares."""
    width = errors.square().median(-1, keepdim=True).values.clamp(min=1)
    return width, (TAIL + 1) / (TAIL * width + errors.square())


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
        misfit = student_cost(self.errors(tasks), width).sum(-1)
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
            width, weights = _tails(error)
            weighted = slopes * weights
            curvature = weighted @ slopes.mT + torch.diag(self.precision + 1e-3)
            direction = torch.linalg.solve(curvature, (weighted * error).sum(-1) + self.precision * tasks)
            candidates = tasks[:, None] - lengths * direction[:, None]
            best = self.costs(candidates, width).argmin(1)
            before, tasks = tasks, candidates[torch.arange(len(tasks), device=device), best]
            if (tasks - before).norm(dim=-1).max() < NUDGE:
                break
        return tasks[self.costs(tasks).argmin()]


class MotorFit:
    """The same for the coordinates and the motor map together, since either can stand in for part of the other.

    Its parameters are the coordinates and then `fault`: the map less the identity, with actions in half ranges.
    """

    def __init__(self, world: WorldModel, space: TaskSpace, rows: Transitions, start: Tensor, prior: float) -> None:
        self.world, self.space, self.rows, self.prior = world, space, rows, prior
        self.precision = prior / (space.anchors.square().mean(0) + 1e-6)
        self.scale = world.variances(rows.rows(None), space.z(start[None])).rsqrt()
        self.half_range, self.identity = world.domain.action.std, torch.eye(world.domain.action_size).to(start)
        self.weights = prior * COUPLING_WEIGHT * (1 - self.identity) + prior * GAIN_WEIGHT * self.identity

    def motors(self, fault: Tensor) -> Tensor:
        """In the environment's units."""
        return (self.identity + fault) * self.half_range / self.half_range[:, None]

    def fault(self, motors: Tensor) -> Tensor:
        return motors * self.half_range[:, None] / self.half_range - self.identity

    def errors(self, tasks: Tensor, action: Tensor) -> Tensor:
        """[tasks, rows, outputs] for tasks [tasks, size] and actions [tasks or 1, rows, action]."""
        rows = self.rows.rows(None)._replace(action=action, obs=self.rows.obs.expand(len(action), -1, -1))
        rows = rows._replace(next_obs=self.rows.next_obs.expand_as(rows.obs))
        errors = self.world.errors(rows, self.space.z(tasks))
        return torch.cat([errors[:, :1], errors[:, 1:] - CARRIED * errors[:, :-1]], dim=1) * self.scale

    def row_costs(self, task: Tensor, fault: Tensor, width: Tensor | float = 1.0) -> Tensor:
        errors = self.errors(task[None], self.rows.action[None] @ self.motors(fault))[0]
        return student_cost(errors, width).sum(-1).nan_to_num(torch.inf)

    def search(self, task: Tensor) -> tuple[Tensor, Tensor]:
        """A reversed motor often pins its joint, where the slopes say little. So each is tried as a start."""
        starts = [0 * self.identity, *(-2 * motor.diag() for motor in self.identity)]
        return self.gauss_newton(task, min(starts, key=lambda fault: self.row_costs(task, fault).sum().item()), 7, 1.0)

    def gauss_newton(self, task: Tensor, fault: Tensor, iterations: int, peak: float = PEAK) -> tuple[Tensor, Tensor]:
        """The prior's peaks narrow from `peak`: narrow from the start, they would hold every motor."""
        size, commands = len(task), self.rows.action / self.half_range
        nudges = torch.cat([task.new_zeros(1, size), NUDGE * torch.eye(size).to(task)])
        for _ in range(iterations):
            action = self.rows.action @ self.motors(fault)
            errors = self.errors(task + nudges, action[None])
            # Towards the middle of the range, where the model has seen more.
            pushes = -ACTION_NUDGE * self.world.domain.action(action).sign().add(0.5).sign().T[..., None]
            pushed = action + pushes * (self.identity * self.half_range)[:, None]
            by_action = (self.errors(task.expand(len(pushed), -1), pushed) - errors[0]) / pushes
            by_motor = commands.T[:, None, :, None] * by_action
            slopes = torch.cat([(errors[1:] - errors[0]).flatten(1) / NUDGE, by_motor.flatten(0, 1).flatten(1)])
            width, weights = _tails(error := errors[0].flatten())
            nearest = fault.round().clamp(-2, 0) * self.identity
            now, pull = (
                torch.cat([task, (fault - nearest).flatten()]),
                self.weights / (peak**2 + (fault - nearest) ** 2),
            )
            precision = torch.cat([self.precision, pull.flatten()]) + 1e-3
            weighted = slopes * weights
            curvature = weighted @ slopes.T + torch.diag(precision)
            direction = torch.linalg.solve_ex(curvature, weighted @ error + precision * now).result.nan_to_num(0, 0, 0)
            cost = student_cost(error, width).sum() + precision @ now.square()
            for length in (1.0, 0.3, 0.0):
                moved = now - length * direction
                task, fault = moved[:size], nearest + moved[size:].view_as(fault)
                if not length or self.row_costs(task, fault, width).sum() + precision @ moved.square() < cost:
                    break
            if peak == PEAK and length * direction[size:].abs().max() < NUDGE:
                break
            peak = max(PEAK, peak / 2.5)
        return task, fault
