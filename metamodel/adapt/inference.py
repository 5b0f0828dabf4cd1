"""From a context to a task. The encoder proposes z; a fit through the frozen model improves on it; a motor map and
a Bayesian last layer correct what z cannot. Each step is kept as far as it predicts context that it did not see."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..config import AdaptSettings
from ..data.logs import Transitions
from ..model.correction import Correction, CorrectionPrior
from ..model.task_space import TaskSpace
from ..model.world import WorldModel
from .fit import Fit, MotorFit
from .residual import fit_residual, persistence

FIT_ROWS, BLOCK = 600, 10  # a longer context is thinned to blocks of rows for the fits
MIN_DISTANCE = 0.1  # training tasks are a sample: the range reaches a little beyond their hull
MIN_FAULT = 0.3
REVERSED = -1.5  # a fault below this is a gain nearer to -1 than to 0
MARGIN = 1.1  # on the most that any in-range task showed
CLEAR = 2.0  # standard errors by which a motor map must predict held-out rows better


class Novelty(NamedTuple):
    score: float
    """Above 1, the task is unlike those the model was validated on."""
    distance: float
    """From the training tasks' convex hull, in units of their spread."""
    misfit: float
    """The model's mean error on the context with z alone, in its own predicted standard deviations."""

    @property
    def out_of_depth(self) -> bool:
        return self.score > 1


class OODThresholds(NamedTuple):
    """What in-range tasks seldom exceed."""

    distance: float = MIN_DISTANCE
    misfit: float = 1.0
    fault: float = 0.4

    @staticmethod
    def of(in_range: Sequence["TaskEstimate"]) -> "OODThresholds":
        signs = [(each.novelty.distance, each.novelty.misfit, each.fault) for each in in_range]
        most = MARGIN * np.quantile(signs, 0.95, axis=0)
        return OODThresholds(*np.maximum(most, (MIN_DISTANCE, 1.0, MIN_FAULT)).tolist())

    def judge(self, distance: float, misfit: float, fault: float = 0.0) -> Novelty:
        return Novelty(max(distance / self.distance, misfit / self.misfit, fault / self.fault), distance, misfit)


class TaskEstimate(NamedTuple):
    task: Tensor  # [size] in the task space
    fitted: bool
    """Whether the fit beat the encoder on held-out context, and was kept."""
    novelty: Novelty
    context: Transitions
    correction: Correction | None = None
    fault: float = 0.0
    """The motor map's largest departure from the identity."""
    explained: bool = True
    """Whether the misfit that the correction leaves, on blocks of the context that it did not see, is familiar."""
    symmetry: int = 0
    """The one through which the task is best known; 0 is none."""
    mirrored: "TaskEstimate | None" = None
    """The estimate of the task as seen through that symmetry."""

    @property
    def acted_on(self) -> "TaskEstimate":
        return self.mirrored or self


@dataclass(frozen=True)
class Inference:
    """A context's rewards are NaN where they are not known."""

    world: WorldModel
    space: TaskSpace
    prior: CorrectionPrior
    settings: AdaptSettings
    thresholds: OODThresholds

    @torch.no_grad()
    def __call__(self, context: Transitions, earlier: TaskEstimate | None = None) -> TaskEstimate:
        """An `earlier` estimate's symmetry and motor map stand, unless the context speaks against them."""
        if not context.size:  # the average training task
            return TaskEstimate(torch.zeros_like(self.space.anchors[0]), False, Novelty(0, 0, 0), context)
        if not self.world.domain.has_rewards:
            context = context._replace(reward=torch.zeros_like(context.reward))

        @cache
        def through(symmetry: int) -> TaskEstimate:
            return self._locate(self.world.domain.reflect(context, symmetry))

        symmetry = earlier.symmetry if earlier else 0
        if self.settings.mirror and through(symmetry).novelty.out_of_depth:
            symmetry = min(range(self.world.domain.symmetries), key=lambda each: through(each).novelty.score)
        known = earlier.acted_on if earlier and earlier.fault and earlier.symmetry == symmetry else None
        estimate = self._correct(through(symmetry), known) if self.settings.correct else through(symmetry)
        if not symmetry:
            return estimate
        novelty = self.thresholds.judge(*through(0).novelty[1:], estimate.fault)
        return through(0)._replace(novelty=novelty, fault=estimate.fault, symmetry=symmetry, mirrored=estimate)

    def _locate(self, context: Transitions) -> TaskEstimate:
        world, space, (rows, held) = self.world, self.space, _thinned(context)
        rewarded = context.rows(context.reward.isfinite())
        task = space.coordinates(world.encode(rewarded)) if rewarded.size else torch.zeros_like(space.anchors[0])
        fitted = False
        if self.settings.fit and held.any():
            candidate = Fit(world, space, rows.rows(~held), task, self.settings.prior).search()
            costs = Fit(world, space, rows.rows(held), task, 0).costs(torch.stack([task, candidate]))
            if fitted := bool(costs[1] < costs[0]):
                fit = Fit(world, space, rows, candidate, self._prior_strength(rows, candidate))
                task = fit.gauss_newton(candidate[None], 3)
        novelty = self.thresholds.judge(space.distance(task), misfit := max(self._misfits(rows, task)))
        return TaskEstimate(task, fitted, novelty, context, explained=misfit <= self.thresholds.misfit)

    def _correct(self, estimate: TaskEstimate, known: TaskEstimate | None) -> TaskEstimate:
        world, space, task, context = self.world, self.space, estimate.task, estimate.context
        rows, held = _thinned(context)
        fault = sound = task.new_zeros(world.domain.action_size, world.domain.action_size)
        whole = MotorFit(world, space, rows, task, self.settings.prior)
        if held.sum() > 1:
            # z may have gone far to mimic a fault, so the search for one starts among the training tasks.
            start = task if world.structure.reward != "shared" else torch.zeros_like(task)
            moved, found = MotorFit(world, space, rows.rows(~held), task, whole.prior).search(start)
            gains = whole.row_costs(task, sound) - whole.row_costs(moved, found)
            # A reversal is too coarse to be an overfit, and may show only in the few rows before the robot falls.
            gains = gains if found.diagonal().min() < REVERSED else gains[held]
            is_faulty = bool(gains.mean() > CLEAR * gains.std() / len(gains) ** 0.5)
            if not is_faulty and known and known.correction:  # a robot at rest shows nothing of its motors
                moved, found = known.task, whole.fault(known.correction.motors)
                is_faulty = bool(whole.row_costs(moved, found).sum() < whole.row_costs(task, sound).sum())
            if is_faulty:
                strength = self._prior_strength(rows._replace(action=rows.action @ whole.motors(found)), moved)
                task, fault = MotorFit(world, space, rows, moved, strength).gauss_newton(moved, found, 3)
        motors = whole.motors(fault)
        context = context._replace(action=context.action @ motors)
        correction, remaining = fit_residual(world, self.prior, space.z(task), context)
        of_dynamics, of_reward = self._misfits(rows._replace(action=rows.action @ motors), task)
        size = fault.abs().max().item()
        return estimate._replace(
            task=task,
            novelty=self.thresholds.judge(*estimate.novelty[1:], size),
            correction=correction._replace(motors=motors),
            fault=size,
            explained=max(of_dynamics if remaining is None else remaining, of_reward) <= self.thresholds.misfit,
        )

    def _scores(self, rows: Transitions, task: Tensor) -> Tensor:
        """[rows, outputs] errors in predicted standard deviations."""
        given = rows.rows(None), self.space.z(task[None])
        return (self.world.errors(*given) * self.world.variances(*given).rsqrt())[0]

    def _misfits(self, rows: Transitions, task: Tensor) -> tuple[float, float]:
        """Of the dynamics, and of the reward."""
        scores, moving = self._scores(rows, task).abs().mean(0), self.world.domain.moving
        return (scores[:-1] @ moving / moving.sum().clamp(min=1)).item(), scores[-1].item()

    def _prior_strength(self, rows: Transitions, task: Tensor) -> float:
        """Rows whose errors persist say less than their number suggests: n rows count as n (1 - r) / (1 + r)."""
        each = persistence(self._scores(rows, task))
        r = (each[-1] if self.world.structure.dynamics == "shared" else each[:-1].mean()).item()
        return self.settings.prior * (1 + r) / (1 - r)


def _thinned(context: Transitions) -> tuple[Transitions, Tensor]:
    """At most `FIT_ROWS` rows; and which are held out: every fourth short block."""
    place = torch.arange(context.size, device=context.obs.device)
    rows = context.rows(place // BLOCK % -(-context.size // FIT_ROWS) == 0)
    return rows, place[: rows.size] // max(1, min(BLOCK, rows.size // 4)) % 4 == 3
