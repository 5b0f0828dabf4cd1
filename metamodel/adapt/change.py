"""Follow a task as its steps come in, and know which of them are of the present task.

Beside the estimate from all those steps, a *fresh* one is fitted to the last few. The task has changed when the fresh
one predicts them far better, and the earlier ones far worse. Those are then set aside, and return if they fit again.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data.buffer import EpisodeBuffer
from ..data.logs import Transitions
from ..model.task import TaskEstimate
from .estimator import Estimator, spread_through, student_costs

BATCH = 24  # rows in a step on an estimate
PACE = 3  # once a task has so many batches of rows, only one step in so many does any work
CONFLICT = 0.5  # the log of the ratio of two estimates' costs, beyond which rows speak for one and against the other
EVIDENCE = 6.0  # what the rows since a change must have beyond that, together. Each adds `CONFLICT` at the most
NEGLIGIBLE = 0.1, 0.4  # of a usual change, and of the reward's spread: a smaller error is no sign of anything


class Stretch(NamedTuple):
    start: int
    """The number of its first step. It lasts until the next stretch."""
    estimate: TaskEstimate | None = None
    """Of its own task, if that is not the present one."""


class Tracker:
    """It keeps an estimate of the present task through each symmetry, its `views`; `estimate` is the most familiar."""

    def __init__(self, estimator: Estimator, estimate: TaskEstimate, context: Transitions) -> None:
        self.estimator, self.experience, self.stretches = estimator, EpisodeBuffer(context), [Stretch(0)]
        self.views = [estimate._replace(task=estimate.unmirrored, symmetry=each) for each in estimator.symmetries]
        self.views[estimate.symmetry] = self.estimate = self.fresh = estimate

    def present(self) -> Transitions:
        """The steps of the present task."""
        return self.experience.rows(self._present())

    def adopt(self, view: TaskEstimate) -> None:
        self.views[view.symmetry] = view
        self.estimate = self.estimator.most_familiar(self.views, self.estimate.symmetry)

    def add(self, row: Transitions) -> int:
        """Takes in a step, and does the next in turn of three jobs: a step on a view, one on the fresh estimate, or a
        look at an earlier stretch. If the task has changed, it returns how many steps ago; and otherwise 0."""
        self.experience.append(row)
        if len(self.stretches) > 1 and self.stretches[1].start <= self.experience.start:
            del self.stretches[0]
        numbers, earlier = self._present(), [place for place, each in enumerate(self.stretches) if each.estimate]
        jobs, waits = divmod(self.experience.end - 1, PACE if len(numbers) > PACE * BATCH else 1)
        if waits:
            return 0
        watches = self.estimator.settings.changes and len(numbers) > BATCH
        turn, job = divmod(jobs, len(self.views) + watches + bool(watches and earlier))
        if job == len(self.views):
            return self._look_for_change(numbers)
        if job < len(self.views):
            rows = self.experience.rows(numbers[spread_through(len(numbers), BATCH, turn)])
            self.adopt(self.estimator.step(self.views[job], rows, len(numbers), rows.size / len(numbers)))
        else:
            self._recall(earlier[turn % len(earlier)])
        return 0

    def state(self) -> dict[str, Any]:
        """What `restore` takes."""
        own = {"views": self.views, "estimate": self.estimate, "fresh": self.fresh, "stretches": self.stretches}
        return own | {"experience": self.experience.latest(), "dropped": self.experience.start}

    def restore(self, state: dict[str, Any]) -> None:
        estimates = state["estimate"], state["fresh"], *state["views"]
        self.estimate, self.fresh, *self.views = map(TaskEstimate.restored, estimates)
        stretches = (Stretch(**each) for each in state["stretches"])
        self.stretches = [Stretch(start, own and TaskEstimate.restored(own)) for start, own in stretches]  # type: ignore[arg-type]
        self.experience = EpisodeBuffer(Transitions(**state["experience"]), state["dropped"])

    def _look_for_change(self, numbers: Tensor) -> int:
        rows, present = self.experience.latest(BATCH), self.views[self.estimate.symmetry]
        start = self.fresh if self.fresh.symmetry == present.symmetry else present
        self.fresh = self.estimator.step(start._replace(inherited=0), rows, BATCH)
        costs, trust = self._costs(self.fresh, present, rows)
        evidence = (trust * ((costs[1] / costs[0]).log() - CONFLICT).clamp(max=CONFLICT)).flip(0).cumsum(0)
        since = int(evidence.argmax()) + 1
        if not (evidence.max() > EVIDENCE and self._conflicts(present, self.fresh, numbers[:-since])):
            return 0
        self.stretches = [each._replace(estimate=each.estimate or present) for each in self.stretches]
        self.stretches.append(Stretch(self.experience.end - since))
        new = self.fresh._replace(task=present.task, inherited=present.inherited + len(numbers) - since)
        new = self.fresh if self._conflicts(self.fresh, new, numbers[-since:]) else new
        self.views = [self.fresh._replace(symmetry=view.symmetry) for view in self.views]
        self.adopt(new)
        return since

    def _recall(self, place: int) -> None:
        start, own = self.stretches[place]
        if own and not self._conflicts(own, self.views[own.symmetry], self._numbers(place)):
            self.stretches[place] = Stretch(start)

    def _conflicts(self, own: TaskEstimate, other: TaskEstimate, numbers: Tensor) -> bool:
        """Whether some steps are predicted far worse by another estimate than by their own."""
        costs, trust = self._costs(own, other, self.experience.rows(numbers[spread_through(len(numbers), 2 * BATCH)]))
        return bool((costs[1] @ trust / (costs[0] @ trust)).log() > CONFLICT)

    def _costs(self, first: TaskEstimate, second: TaskEstimate, rows: Transitions) -> tuple[Tensor, Tensor]:
        """[2, rows] of each estimate, and [rows] how far either is trusted. Both costs start from about what noise
        alone would give, so that their ratio is large only if one of them is surprised."""
        errors, variances, disagreement = self.estimator.compared([first, second], rows)
        negligible = errors.new_tensor([NEGLIGIBLE[0]] * (errors.shape[-1] - 1) + [NEGLIGIBLE[1]])
        costs = self.estimator.news(rows) * student_costs(errors, variances.amax(0) + negligible**2)
        return (costs + 0.5).sum(-1), self.estimator.trust(disagreement.amin(0))

    def _numbers(self, place: int) -> Tensor:
        ends = [*(each.start for each in self.stretches[1:]), self.experience.end]
        return torch.arange(max(self.stretches[place].start, self.experience.start), ends[place])

    def _present(self) -> Tensor:
        return torch.cat([self._numbers(place) for place, each in enumerate(self.stretches) if not each.estimate])
