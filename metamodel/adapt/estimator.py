"""From a context to a task: Gauss-Newton through the frozen model, for z and the motor map.

`step` is the whole method. An observing agent takes one such step at a time, and `infer` repeats it from the encoder's
proposal. Errors are Student-t, so that a missed contact does not drag the fit, and a row counts as far as the model
is trusted there, so that a fall does not either.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.quasirandom import SobolEngine

from ..config import AdaptSettings
from ..data.logs import Transitions
from ..model.linear import LinearModel
from ..model.task import NUDGE, TaskEstimate, TaskSpace, Thresholds
from ..model.world import Ensemble, Fit, WorldModel, trust_of
from ..planners.networks import Weights, in_float32
from .correction import FEWEST_ROWS, fitted_residual
from .held_out import errors_of_no_change, free_run_errors, is_better, overall, runs_better

FITTED_ROWS, CORRECTED_ROWS = 256, 6000  # a longer context is thinned to so many
ITERATIONS = 10
TAIL = 4.0  # degrees of freedom of the errors
SHARPNESS = 16  # steps in the stretch by whose trust a row is weighed
TRUSTED_ROWS = 4  # so many count in full, however far from the logs they all lie
MOTOR_PRIOR = 10.0  # nats for each unit by which an entry of the motor map departs from the identity
FAULT_GAIN, FAULT_COST = 0.25, 30.0  # what changed gains must save, and couplings again: a share of the cost, and more
SCATTER, RESTARTS, REACH = 256, 3, 4.0  # for a goal: starts tried, starts descended from, and how far out they lie
WILD = 0.02  # of the rows count no more than the rest do, so that no one reading makes a task unfamiliar


@dataclass(frozen=True)
class Estimator:
    """A context's rewards are NaN where they are not known."""

    world: WorldModel
    space: TaskSpace
    linear: LinearModel
    tolerated: float
    """The disagreement up to which a step is wholly trusted."""
    settings: AdaptSettings
    thresholds: Thresholds

    @property
    def average_task(self) -> TaskEstimate:
        return TaskEstimate.of(torch.zeros_like(self.space.nominal), self.world.domain.action_size)

    @property
    def symmetries(self) -> range:
        return range(self.world.domain.symmetries if self.settings.mirror else 1)

    @torch.no_grad()
    def infer(self, context: Transitions) -> TaskEstimate:
        if not context.size:
            return self.average_task
        views = [self._from_scratch(context, 0)]
        if views[0].novelty.out_of_depth:
            views += [self._from_scratch(context, symmetry) for symmetry in self.symmetries[1:]]
        return self.corrected(self.most_familiar(views), context)

    def most_familiar(self, views: Sequence[TaskEstimate], present: int = 0) -> TaskEstimate:
        """Of a task's estimates through each symmetry. The `present` one stays unless it is unfamiliar."""
        scores = [self.thresholds.judge(*view.novelty[1:]).score for view in views]
        best = scores.index(min(scores)) if scores[present] > 1 and is_better(min(scores), scores[present]) else present
        view, is_familiar = views[best], best != 0 and not views[best].novelty.out_of_depth
        return view._replace(novelty=views[0].novelty, unmirrored=views[0].task, has_familiar_image=is_familiar)

    def converged(self, estimate: TaskEstimate, context: Transitions) -> TaskEstimate:
        rows = context.rows(spread_through(context.size, CORRECTED_ROWS))
        if rows.size > FITTED_ROWS:  # a weighted sample, so that a long fall leaves room for the steps before it
            trust = self.trust(self.compared([estimate], rows).disagreement[0]) * self.news(rows)[:, 0]
            draws = spread_through(2**30, rows.size).to(trust) + 1
            rows = rows.rows((trust.log() - draws.log()).topk(FITTED_ROWS).indices)
        for _ in range(ITERATIONS):
            before, estimate = estimate, self.step(estimate, rows, context.size)
            if max((new - old).abs().max() for new, old in zip(estimate[:2], before[:2], strict=True)) < NUDGE / 4:
                break
        return estimate

    @in_float32()
    def step(self, estimate: TaskEstimate, rows: Transitions, total: int, rate: float = 1.0) -> TaskEstimate:
        """Moves the estimate by the share `rate` of one step, on `rows` that stand for a context of `total`."""
        rows, task, motors = self._seen_through(estimate.symmetry, rows), estimate.task, estimate.motors
        nudged = self._fit(task + NUDGE * torch.eye(len(task) + 1).to(task)[:, 1:], motors[None], rows)
        trust, errors = self.trust(nudged.disagreement[0]), nudged.errors[0]
        trust = (trust / trust.topk(min(TRUSTED_ROWS, rows.size)).values[-1]).clamp(max=1)
        weights = trust[:, None] * self.news(rows) * min(total, FITTED_ROWS) / rows.size
        # Far from the answer every row would count as an outlier, so the tails are as wide as the errors.
        variances = nudged.variances[0]
        width = _weighted_median(errors.square() / variances, weights).clamp(min=1)
        slopes = torch.cat([(nudged.errors[1:] - errors) / NUDGE, self._motor_slopes(task, motors, rows, errors)])
        weighted = (slopes * weights * (TAIL + 1) / (TAIL * width * variances + errors.square())).flatten(1)
        tasks, maps = self._candidates(
            estimate, rows, weighted @ slopes.flatten(1).T, weighted @ errors.flatten(), width.max()
        )

        # The variances are fixed, or the fit could win by moving to where the model claims to know less.
        tried, is_faulty = self._fit(tasks, maps, rows), maps != torch.eye(len(motors)).to(motors)
        kinds = is_faulty.any((1, 2)).int() + (is_faulty.sum((1, 2)) > len(motors)).int()
        costs = (weights * student_costs(tried.errors, variances)).sum(1)
        of_motion = costs[:, :-1].sum(1) / (1 - FAULT_GAIN) ** kinds + FAULT_COST * kinds
        best = (of_motion + costs[:, -1] + self._prior_costs(tasks)).nan_to_num(torch.inf).argmin()

        task, motors = (
            task.lerp(tasks[best], rate * total / (total + estimate.inherited)),
            motors.lerp(maps[best], rate),
        )
        estimate = estimate._replace(task=task, motors=motors, unmirrored=task, residual=None, rows=total)
        misfit = self._misfit(tried.errors[best] * tried.variances[best].rsqrt())
        misfit = rate * misfit + (1 - rate) * estimate.novelty.misfit
        novelty = self.thresholds.judge(self.space.distance(task), misfit, estimate.fault)
        return estimate._replace(novelty=novelty, explained=misfit <= self.thresholds.misfit)

    def corrected(self, estimate: TaskEstimate, context: Transitions) -> TaskEstimate:
        """With a residual for what z and the motors cannot explain."""
        if not self.settings.correct or context.size < FEWEST_ROWS:
            return estimate
        stretch = torch.arange(context.size, device=context.obs.device) // FITTED_ROWS
        rows = _without_repeats(context.rows(stretch % -(-context.size // CORRECTED_ROWS) == 0))
        rows = self._seen_through(
            estimate.symmetry, rows if rows.size >= FEWEST_ROWS else context.rows(slice(FEWEST_ROWS))
        )
        ensemble = self._ensemble(estimate.task[None], estimate.motors[None])
        residual, scores, errors, judged = fitted_residual(ensemble, rows, self.linear)
        if self.world.domain.layout.history and estimate.task.any():  # z was fitted to single steps, and may drift
            average = self.average_task.task
            if is_better(overall(free_run_errors(self._ensemble(average[None]), judged), 0)[-1], errors[-1], rows.size):
                return self.corrected(estimate._replace(task=average), context)
        some = self._fit(estimate.task[None], estimate.motors[None], rows.rows(spread_through(rows.size, len(scores))))
        misfit = self._misfit(torch.cat([scores, (some.errors * some.variances.rsqrt())[0, :, -1:]], dim=1))
        predicts = runs_better(errors, overall(errors_of_no_change(self.world.domain, judged), 0))
        return estimate._replace(residual=residual, explained=misfit <= self.thresholds.misfit and bool(predicts))

    def compared(self, estimates: Sequence[TaskEstimate], rows: Transitions) -> Fit:
        """Of estimates through one symmetry, side by side."""
        tasks, maps = (torch.stack([estimate[part] for estimate in estimates]) for part in range(2))  # type: ignore[misc]
        return self._fit(tasks, maps, self._seen_through(estimates[0].symmetry, rows))

    def trust(self, disagreement: Tensor) -> Tensor:
        """[rows] the chance that a stretch of steps like each would be trusted throughout."""
        return (trust_of(disagreement, self.tolerated) ** SHARPNESS).nan_to_num(0) + 1e-30

    def news(self, rows: Transitions) -> Tensor:
        """[rows, outputs] how much each says that the row before did not. A system that lies still repeats one change
        of state, and one error of the model's would pass for many."""
        domain = self.world.domain
        change = domain.observed(rows.next_obs - rows.obs) / domain.change.std
        motion = change.square().mean(-1, keepdim=True).sqrt().clamp(max=1)
        return F.pad(motion.expand_as(change), (0, 1), value=1.0)

    def _from_scratch(self, context: Transitions, symmetry: int) -> TaskEstimate:
        rows = self._seen_through(symmetry, context.rows(spread_through(context.size, FITTED_ROWS)))
        average = self.average_task._replace(symmetry=symmetry)
        starts = self._proposal(average.task, rows)[None]

        def costs(tasks: Tensor) -> Tensor:
            errors = self._fit(tasks, average.motors[None], rows).errors
            return (student_costs(errors, scale).sum((1, 2)) + self._prior_costs(tasks)).nan_to_num(torch.inf)

        scale = self._fit(starts, average.motors[None], rows).variances
        if self.settings.fit and self.world.structure.reward in ("goal", "free"):
            # A goal can lie on any side of all that the context saw.
            scatter = (
                REACH * (2 * SobolEngine(self.space.size).draw(SCATTER).to(starts) - 1) * self.space.variances.sqrt()
            )
            starts = torch.cat([starts, scatter[costs(scatter).topk(RESTARTS, largest=False).indices]])
        ends = [self.converged(average._replace(task=start), context) for start in starts]
        return ends[int(costs(torch.stack([end.task for end in ends])).argmin())]

    def _candidates(
        self, estimate: TaskEstimate, rows: Transitions, curvature: Tensor, gradient: Tensor, width: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Tasks and motor maps: the estimate; the encoder's proposal; and a whole and a short Newton step with sound
        motors, with their gains free, and with their couplings free too. The motors' prior gives way as far as the
        errors' `width` has grown, or it would hold every motor."""
        (task, motors, *_), identity = estimate, torch.eye(len(estimate.motors)).to(gradient)
        size, proposal, fault = len(task), self._proposal(task, rows), (motors - identity).flatten()
        task = task if self.settings.fit else proposal
        here = torch.cat([task, fault])[: len(gradient)]
        free = torch.stack([0 * identity, identity, torch.ones_like(identity)]).flatten(1)
        free = torch.cat([free.new_full((3, size), self.settings.fit), free], dim=1)
        free = free[: 3 if len(here) > size else 1, : len(here)]

        held = torch.cat([task, 0 * fault])[: len(here)] * (1 - free)
        system = curvature * free[:, None] * free[..., None]
        target = free * ((here - held) @ curvature - gradient + 1e-3 * here)
        # The motors' prior is a lasso, solved by reweighting. At first it lets any gain go far.
        whole = torch.cat([task, fault.abs().maximum(identity.flatten())])[: len(here)].expand_as(free)
        for _ in range(2):
            precision = MOTOR_PRIOR / (whole.abs() + 0.1) / width
            precision[:, :size] = self.settings.prior / self.space.variances
            whole = held + torch.linalg.solve_ex(system + (precision + 1e-3).diag_embed(), target).result.nan_to_num(
                0, 0, 0
            )
        tried = torch.cat([here[None], torch.cat([proposal, here[size:]])[None], whole, here.lerp(whole, 0.3)])
        faults = tried[:, size:].view(-1, *identity.shape) if len(here) > size else fault.view(1, *identity.shape)
        return tried[:, :size], (identity + faults).expand(len(tried), -1, -1)

    def _motor_slopes(self, task: Tensor, motors: Tensor, rows: Transitions, errors: Tensor) -> Tensor:
        """[entries of the map, rows, outputs]. With dead time, a motor shows in past actions, so it has no map;
        and a few rows would fit any."""
        domain = self.world.domain
        if domain.layout.history or not self.settings.correct or rows.size <= len(motors) + 1:
            return errors[None][:0]
        commands = domain.action(rows.action)
        pushed = domain.action.restore(commands @ motors + NUDGE * torch.eye(len(motors)).to(motors)[:, None])
        slopes = (self._ensemble(task[None]).fit(rows.rows(None)._replace(action=pushed)).errors - errors) / NUDGE
        slopes[..., -1] = 0  # it is the motion that shows a motor
        return (commands.T[:, None, :, None] * slopes).flatten(0, 1)

    def _proposal(self, otherwise: Tensor, rows: Transitions) -> Tensor:
        rewarded = rows.rows(rows.reward.isfinite())
        return self.space.coordinates(self.world.encode(rewarded)) if rewarded.size else otherwise

    def _prior_costs(self, tasks: Tensor) -> Tensor:
        """Of a Gaussian that is shaped like the training tasks."""
        return self.settings.prior * (tasks.square() / self.space.variances).sum(-1)

    def _seen_through(self, symmetry: int, rows: Transitions) -> Transitions:
        domain = self.world.domain
        return domain.reflect(rows if domain.has_rewards else rows._replace(reward=0 * rows.obs[:, 0]), symmetry)

    @cached_property
    def _nets(self) -> tuple[Weights, Weights]:
        return self.world.nets(own=True)

    def _ensemble(self, tasks: Tensor, maps: Tensor | None = None) -> Ensemble:
        return self.world.at(self.space.z(tasks), nets=self._nets)._replace(motors=maps)

    @in_float32()
    def _fit(self, tasks: Tensor, maps: Tensor, rows: Transitions) -> Fit:
        """Tasks that share a motor map can share the hidden layers."""
        fit = self._ensemble(tasks, maps[:1] if maps.stride(0) == 0 else maps).fit(rows.rows(None))
        return Fit(*(part.expand(len(tasks), *part.shape[1:]) for part in fit))

    def _misfit(self, scores: Tensor) -> float:
        """The mean size of standard scores [rows, outputs]: the change of state's, or the reward's if that is more."""
        sizes, moving = scores.abs(), self.world.domain.moving
        sizes = sizes.minimum(sizes.kthvalue(max(1, int((1 - WILD) * len(sizes))), 0).values).mean(0)
        return max(sizes[:-1] @ moving / moving.sum().clamp(min=1), sizes[-1]).item()


def student_costs(errors: Tensor, variances: Tensor) -> Tensor:
    """Twice the negative log likelihood, less a constant."""
    return (TAIL + 1) * torch.log1p(errors.square() / (TAIL * variances))


def _without_repeats(rows: Transitions) -> Transitions:
    """A row that is there twice would be checked against itself."""
    firsts = np.unique(
        torch.cat([rows.obs, rows.action, rows.next_obs], 1).numpy(force=True), axis=0, return_index=True
    )
    return rows.rows(torch.from_numpy(np.sort(firsts[1])))


def _weighted_median(values: Tensor, weights: Tensor) -> Tensor:
    """Of each column."""
    ordered, order = values.sort(0)
    below = weights.gather(0, order).cumsum(0)
    return ordered.gather(0, (below < below[-1] / 2).sum(0, keepdim=True))[0]


def spread_through(count: int, most: int, turn: int = 0) -> Tensor:
    """At most so many of `count` row numbers. Steps of the golden ratio keep time with no gait, and each `turn` goes on
    from the last."""
    if count <= most:
        return torch.arange(count)
    return (torch.arange(turn * most, (turn + 1) * most, dtype=torch.float64) * (5**0.5 - 1) / 2 % 1 * count).long()
