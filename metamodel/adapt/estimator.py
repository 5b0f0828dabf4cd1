"""From a context to a task. The encoder proposes z; a fit through the frozen model, on the rows that it knows, improves
on that and looks for a motor map; a residual corrects what neither can."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from ..config import AdaptSettings
from ..data.logs import Logs, Transitions
from ..data.sampler import best_rows
from ..model.domain import Domain
from ..model.estimate import TaskEstimate, Thresholds
from ..model.task_space import TaskSpace
from ..model.world import WorldModel
from ..planners.support import Support
from .fit import Fit, Guess
from .ridge import MIN_ROWS, Fleet, fit_residual
from .work import CALL_ROWS, Work, in_pieces

FIT_ROWS, RESIDUAL_ROWS, BLOCK = 400, 6000, 10  # a longer context is thinned to so many rows, in blocks
FEWEST_ROWS = 4  # to fit to; with fewer that the model knows, it is fitted to all
SUPPORTING = 0.5  # of the logs' episodes, by return. The others hold falls, of which the model knows little
WILD = 0.02  # of the rows count no more than the rest do, so that no one reading makes a task unfamiliar
WORTHWHILE = 0.1  # of a row's cost: more parameters always gain a little, since no model is exact
DECISIVE = 40.0  # in costs, which are twice the negative log likelihood


def support_of(domain: Domain, logs: Logs, obs_map: Tensor | None = None) -> Support:
    """A column that good behaviour leaves still keeps some of its spread in all the logs, as the model's noise does."""
    obs, least_std = logs.data.obs[best_rows(logs, SUPPORTING)], domain.obs.std / 4
    return Support.of(obs, least_std) if obs_map is None else Support.of(obs @ obs_map, least_std @ obs_map.abs())


@dataclass(frozen=True)
class Prior:
    """What the logs say before any context."""

    support: Support
    fleet: Fleet

    @staticmethod
    def of(world: WorldModel, space: TaskSpace, memory: Logs) -> "Prior":
        places = torch.linspace(0, 1, max(8, 5 * FIT_ROWS // memory.task_count), device=memory.offsets.device)
        some = memory.data.rows(memory.offsets[:-1, None] + (places * (memory.offsets.diff()[:, None] - 1)).long())
        errors = world.at(space.z(space.anchors)).errors(*some[:4], slice(-1))
        fleet = Fleet.of(world.domain, memory.tasks(), errors.square().mean((0, 1)))
        return Prior(support_of(world.domain, memory), fleet)


@dataclass(frozen=True)
class Estimator:
    """A context's rewards are NaN where they are not known."""

    world: WorldModel
    space: TaskSpace
    prior: Prior
    settings: AdaptSettings
    thresholds: Thresholds

    @cached_property
    def average_task(self) -> TaskEstimate:
        return TaskEstimate.of(torch.zeros_like(self.space.anchors[0]), self.world.domain.action_size)

    def update(self, context: Transitions, earlier: TaskEstimate | None = None) -> Work[TaskEstimate]:
        """An `earlier` estimate's symmetry, task and motors stand, unless the context clearly speaks against them."""
        if not context.size:
            return self.average_task
        domain = self.world.domain
        if not domain.has_rewards:
            context = context._replace(reward=torch.zeros_like(context.reward))
        symmetry = earlier.symmetry if earlier else 0
        plain, fit = yield from self._locate(context, 0)
        estimate, fit = (yield from self._locate(context, symmetry)) if symmetry else (plain, fit)
        if self.settings.mirror and estimate.novelty.out_of_depth:
            for other in (each for each in range(domain.symmetries) if each != symmetry):
                located = yield from self._locate(context, other)
                estimate, fit = min((estimate, fit), located, key=lambda pair: pair[0].novelty.score)

        best = by_z = Guess(estimate.task, 0 * fit.identity)
        stands = earlier and earlier.rows and earlier.symmetry == estimate.symmetry
        known = [Guess(earlier.task, fit.fault(earlier.motors))] if earlier and stands else []
        # With dead time, a motor shows in past actions, where the residual finds it.
        if self.settings.correct and fit.rows.size >= FEWEST_ROWS and not domain.layout.history:
            # z may have gone far to mimic a fault, so the search for one also starts from the nominal task.
            start = by_z._replace(task=self.space.nominal) if self.world.structure.reward == "shared" else by_z
            faulty = yield from fit.find_motors([start, by_z, *known])
            best = faulty if (yield from _beats(fit, faulty, by_z)) else by_z
        if known:  # a robot at rest shows nothing of its motors
            best = best if (yield from _beats(fit, best, known[0])) else known[0]

        fault = best.fault.abs().max().item()
        novelty = self.thresholds.judge(*plain.novelty[1:], fault)
        estimate = estimate._replace(task=best.task, motors=fit.motors(best.fault), novelty=novelty, fault=fault)
        estimate = estimate._replace(unmirrored=plain.task if estimate.symmetry else best.task)
        return (yield from self.with_residual(estimate, context))

    def _locate(self, context: Transitions, symmetry: int) -> Work[tuple[TaskEstimate, Fit]]:
        """By z alone, as seen through a symmetry."""
        world, space, context = self.world, self.space, self.world.domain.reflect(context, symmetry)
        rows = _thinned(self._known(context), FIT_ROWS)
        rewarded = rows.rows(rows.reward.isfinite())
        task = space.coordinates(world.encode(rewarded)) if rewarded.size else self.average_task.task
        yield CALL_ROWS
        _, variances = yield from self._errors(rows, task)
        fit = Fit(world, space, rows, variances.rsqrt(), self.settings.prior)
        if self.settings.fit and rows.size >= FEWEST_ROWS:
            task = (yield from fit.find_task(Guess(task, 0 * fit.identity))).task
        errors, variances = yield from self._errors(_thinned(context, FIT_ROWS), task)
        novelty = self.thresholds.judge(space.distance(task), misfit := self._misfit(errors, variances))
        estimate = TaskEstimate.of(task, world.domain.action_size)._replace(symmetry=symmetry, rows=context.size)
        return estimate._replace(novelty=novelty, explained=misfit <= self.thresholds.misfit), fit

    def with_residual(self, estimate: TaskEstimate, context: Transitions) -> Work[TaskEstimate]:
        if not self.settings.correct:
            return estimate
        domain = self.world.domain
        rows = _thinned(self._known(domain.reflect(context, estimate.symmetry)), RESIDUAL_ROWS, 4 * BLOCK)
        rows = rows._replace(action=rows.action @ estimate.motors)
        (errors, variances), residual = (yield from self._errors(rows, estimate.task)), None
        if rows.size >= MIN_ROWS:
            x, change = domain.inputs(rows.obs, rows.action), domain.target(rows.next_obs - rows.obs)
            given = x, (change - errors[:, :-1]) * domain.moving, errors[:, :-1] * domain.moving, variances[:, :-1]
            residual, errors[:, :-1] = yield from fit_residual(*given, self.prior.fleet)
        return estimate._replace(residual=residual, explained=self._misfit(errors, variances) <= self.thresholds.misfit)

    def _known(self, rows: Transitions) -> Transitions:
        """After a fall, the model's errors say nothing of the task."""
        known = self.prior.support.grown(rows.obs, rows.obs[:1]).known(rows.obs) > 0.5
        return rows.rows(known) if known.sum() >= FEWEST_ROWS else rows

    def _errors(self, rows: Transitions, task: Tensor) -> Work[tuple[Tensor, Tensor]]:
        """[rows, outputs], and the variances that the ensemble expects of them."""
        ensemble = self.world.at(self.space.z(task[None]))
        both = yield from in_pieces(rows.size, 1, lambda some: torch.cat(ensemble.judge(rows.rows((None, some)))))
        return both[0], both[1]

    def _misfit(self, errors: Tensor, variances: Tensor) -> float:
        """The mean standard score of the change of state, or of the reward if that is more."""
        scores, moving = errors.abs() * variances.rsqrt(), self.world.domain.moving
        scores = scores.minimum(scores.quantile(1 - WILD, 0, interpolation="lower")).mean(0)
        return max(scores[:-1] @ moving / moving.sum().clamp(min=1), scores[-1]).item()


def _beats(fit: Fit, new: Guess, old: Guess) -> Work[bool]:
    """The one test of evidence: a decisive gain in all, and in some stretch of rows beyond what is worthwhile there.
    A reversed motor may show only in the few rows before it pins its joint."""
    before, after = yield from fit.row_costs([old, new])
    gained = F.pad(((1 - WORTHWHILE) * before - after).cumsum(0), (1, 0))
    return bool((before - after).sum() > DECISIVE and (gained - gained.cummin(0).values).max() > DECISIVE)


def _thinned(rows: Transitions, most: int, block: int = BLOCK) -> Transitions:
    return rows.rows(torch.arange(rows.size, device=rows.obs.device) // block % -(-rows.size // most) == 0)
