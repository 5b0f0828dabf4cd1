"""Gauss-Newton through the frozen model, for a task's coordinates and its motor map."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from ..data.logs import Transitions
from ..model.task_space import TaskSpace
from ..model.world import WorldModel
from .work import Work, in_pieces

TAIL = 4.0  # degrees of freedom of the Student-t errors: a missed contact must not drag the fit
NUDGE, ACTION_NUDGE = 0.02, 0.15  # an action's passes through hidden layers, which may round to bfloat16
SCATTER, RESTARTS, REACH = 256, 6, 4.0  # starts tried, starts descended from, and how far out, in training spreads
# The motor map's prior has heavy tails, and sharp peaks where a motor is sound, dead or reversed, and not coupled.
PEAK, GAIN_WEIGHT, COUPLING_WEIGHT = 0.05, 2.0, 12.0
# For motors, the share of each row's error that is taken off the next (Cochrane and Orcutt, 1949). A robot stuck in a
# pose that the model does not know has the same error row after row, which would pass for a weak motor.
CARRIED = 0.8


class Guess(NamedTuple):
    task: Tensor  # [..., size]
    fault: Tensor  # [..., action, action] the motor map less the identity, with actions in half ranges


class Fit:
    """Robust least squares on some rows, with a Gaussian prior on the coordinates shaped like the training tasks."""

    def __init__(self, world: WorldModel, space: TaskSpace, rows: Transitions, scale: Tensor, prior: float) -> None:
        """`scale` [rows, outputs] standardises the errors. It is fixed, or the fit could win by moving to where the
        model claims to know less."""
        self.world, self.space, self.rows, self.scale = world, space, rows, scale
        self.precision = prior / space.variances
        self.half_range, self.identity = world.domain.action.std, torch.eye(world.domain.action_size).to(scale)
        self.weights = prior * (COUPLING_WEIGHT * (1 - self.identity) + GAIN_WEIGHT * self.identity)

    def motors(self, fault: Tensor) -> Tensor:
        """In the environment's units."""
        return (self.identity + fault) * self.half_range / self.half_range[:, None]

    def fault(self, motors: Tensor) -> Tensor:
        return motors * self.half_range[:, None] / self.half_range - self.identity

    def row_costs(self, guesses: list[Guess]) -> Work[Tensor]:
        """[guesses, rows]"""
        tasks, faults = map(torch.stack, zip(*guesses, strict=True))
        errors = yield from self._errors(tasks, self.rows.action @ self.motors(faults))
        return _student_cost(errors).sum(-1).nan_to_num(torch.inf)

    def find_task(self, start: Guess) -> Work[Guess]:
        """With the motors as they are. A goal can lie on any side of all that the context saw, so descend from the
        best of a wide scatter too."""
        tasks, action = start.task[None], self.rows.action[None] @ self.motors(start.fault)
        if self.world.structure.reward in ("goal", "free"):
            unit = SobolEngine(self.space.size).draw(SCATTER).to(tasks)
            scatter = REACH * (2 * unit - 1) * self.space.variances.sqrt()
            errors = yield from self._errors(scatter, action, varying_only=True)
            costs = _student_cost(errors).sum((1, 2)) + (self.precision * scatter.square()).sum(-1)
            tasks = torch.cat([tasks, scatter[costs.nan_to_num(torch.inf).topk(RESTARTS, largest=False).indices]])
        return (yield from self._descend(Guess(tasks, start.fault[None]), 12, with_motors=False))

    def find_motors(self, starts: list[Guess]) -> Work[Guess]:
        """Together with the task, since either can stand in for part of the other. A reversed motor often pins its
        joint, where the slopes say little, so each is tried as a start too."""
        starts = [*starts, *(Guess(starts[0].task, -2 * motor.diag()) for motor in self.identity)]
        best = starts[int((yield from self.row_costs(starts)).sum(1).argmin())]
        return (yield from self._descend(Guess(best.task[None], best.fault[None]), 8, with_motors=True))

    def _descend(self, starts: Guess, iterations: int, with_motors: bool) -> Work[Guess]:
        """The best end from several starts. A step that turns out worse is taken back, and tried shorter."""
        size, shape = self.space.size, (-1, *self.identity.shape)
        here = tried = torch.cat([starts.task, starts.fault.flatten(1)], dim=1) if with_motors else starts.task
        length = here.new_ones(len(here), 1)
        for iteration in range(iterations + 1):
            guess = Guess(tried[:, :size], tried[:, size:].view(shape) if with_motors else starts.fault)
            new_errors, new_slopes = yield from self._linearise(guess, with_motors)
            if not iteration:
                errors, slopes = new_errors, new_slopes
            # Far from the answer every row would count as an outlier, so the tails start as wide as the errors. So do
            # the prior's peaks: narrow from the start, they would hold every motor.
            width, peak = errors.square().median(-1, keepdim=True).values.clamp(min=1), max(PEAK, 2.5**-iteration)
            centre, precision = self._prior(here, peak)
            old, new = (
                _student_cost(e, width).sum(-1, keepdim=True)
                + (precision * (x - centre).square()).sum(-1, keepdim=True)
                for e, x in ((errors, here), (new_errors, tried))
            )
            better = new <= old
            here, errors = tried.where(better, here), new_errors.where(better, errors)
            slopes, length = new_slopes.where(better[..., None], slopes), (length * 0.3).masked_fill(better, 1)

            centre, precision = self._prior(here, peak)
            weighted = slopes * ((TAIL + 1) / (TAIL * width + errors.square()))[:, None]
            curvature = weighted @ slopes.mT + torch.diag_embed(precision + 1e-3)
            gradient = (weighted * errors[:, None]).sum(-1) + precision * (here - centre)
            tried = here - length * torch.linalg.solve_ex(curvature, gradient).result.nan_to_num(0, 0, 0)
            if (peak == PEAK or not with_motors) and (tried - here).abs().max() < NUDGE / 4:
                break
        best = here[(_student_cost(errors).sum(-1) + (precision * (here - centre).square()).sum(-1)).argmin()]
        return Guess(best[:size], best[size:].view_as(self.identity) if with_motors else starts.fault[0])

    def _prior(self, here: Tensor, peak: float) -> tuple[Tensor, Tensor]:
        """The centre and the precision of the Gaussian that stands in for it at `here` [starts, parameters]."""
        size = self.space.size
        centre, precision = torch.zeros_like(here[:, :size]), self.precision.expand(len(here), -1)
        if here.shape[1] == size:
            return centre, precision
        nearest = here[:, size:].round().clamp(-2, 0) * self.identity.flatten()
        pull = self.weights.flatten() / (peak**2 + (here[:, size:] - nearest) ** 2)
        return torch.cat([centre, nearest], dim=1), torch.cat([precision, pull], dim=1)

    def _linearise(self, guess: Guess, with_motors: bool) -> Work[tuple[Tensor, Tensor]]:
        """Errors [starts, rows * outputs], and their slopes [starts, parameters, the same] by finite differences."""
        size, action = self.space.size, self.rows.action @ self.motors(guess.fault)
        nudged = guess.task[:, None] + NUDGE * torch.eye(size + 1).to(action)[:, 1:]
        errors = yield from self._errors(nudged.flatten(0, 1), action, varying_only=not with_motors)
        errors = errors.unflatten(0, (-1, size + 1))
        slopes = (errors[:, 1:] - errors[:, :1]) / NUDGE
        if with_motors:
            # Towards the middle of the range, where the model has seen more.
            pushes = -ACTION_NUDGE * self.world.domain.action(action[0]).sign().add(0.5).sign().T[..., None]
            pushed = action + pushes * (self.identity * self.half_range)[:, None]
            both = yield from self._errors(guess.task, torch.cat([action, pushed]), whiten=False)
            commands = (self.rows.action / self.half_range).T[:, None, :, None]
            by_motor = self._whitened((commands * (both[1:] - both[0]) / pushes).flatten(0, 1))
            slopes = torch.cat([slopes, by_motor[None]], dim=1)
        return errors[:, 0].flatten(1), slopes.flatten(2)

    def _errors(self, tasks: Tensor, actions: Tensor, varying_only: bool = False, whiten: bool = True) -> Work[Tensor]:
        """[tasks, rows, outputs] for tasks [tasks or 1, size] and actions [tasks or 1, rows, action]."""
        ensemble, rows = self.world.at(self.space.z(tasks).expand(max(len(tasks), len(actions)), -1)), self.rows
        outputs = self.world.varying if varying_only else slice(None)

        def compute(some: slice) -> Tensor:
            obs, next_obs = (x[some].expand(len(actions), -1, -1) for x in (rows.obs, rows.next_obs))
            return ensemble.errors(obs, actions[:, some], rows.reward[some], next_obs, outputs)

        # Where z enters after the hidden layers, tasks share them.
        is_shared = self.world.structure.dynamics in ("shared", "gain") and len(actions) == 1
        errors = yield from in_pieces(
            rows.size, 1 + len(tasks) / 6 if is_shared else max(len(tasks), len(actions)), compute
        )
        if varying_only:
            return errors * self.scale[:, outputs]
        return self._whitened(errors) if whiten else errors

    def _whitened(self, errors: Tensor) -> Tensor:
        return torch.cat([errors[:, :1], errors[:, 1:] - CARRIED * errors[:, :-1]], dim=1) * self.scale


def _student_cost(errors: Tensor, width: Tensor | float = 1.0) -> Tensor:
    return (TAIL + 1) * torch.log1p(errors.square() / (TAIL * width))
