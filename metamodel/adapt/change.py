"""Notice that the task has changed. A CUSUM (Page, 1954) of the model's surprise raises a suspicion; it is a change
only if the rows before and since cannot be of one task. Otherwise the agent has merely come somewhere new."""

from collections.abc import Callable
from dataclasses import dataclass
from math import log

from ..data.logs import Transitions
from .dynamics import TaskDynamics
from .inference import TaskEstimate

USUAL = 3.0  # a mean squared standard score above this counts towards a suspicion, and one below it against
STRIDE, SUSPICIOUS = 1.5, 9.0  # the most that a step moves the sum, so that one impact is not enough; and its limit
MIN_BEFORE = 20  # rows: with fewer, there is no settled estimate to depart from
CONFLICT = 4.0  # how many times worse each side's rows must be predicted by an estimate from the other side


@dataclass
class Cusum:
    total: float = 0.0
    rows: int = 0
    """Since the sum was last 0."""
    tested: int = 0
    """`rows` at the last suspicion. The next one waits for twice as many."""

    def suspects(self, surprise: float) -> bool:
        step = min(STRIDE, max(-STRIDE, log(surprise / USUAL + 1e-9)))
        self.total, self.rows = min(SUSPICIOUS, self.total + step), self.rows + 1
        if self.total <= 0:
            self.total, self.rows, self.tested = 0.0, 0, 0
        if self.total < SUSPICIOUS or self.rows < 2 * self.tested:
            return False
        self.tested = self.rows
        return True


def since_change(
    current: TaskEstimate,
    context: Transitions,
    suspected: int,
    infer: Callable[[Transitions], TaskEstimate],
    dynamics_of: Callable[[TaskEstimate], TaskDynamics],
) -> TaskEstimate | None:
    """The estimate from the last `suspected` rows alone, if those are of another task than the rows before them."""
    before, since = context.rows(slice(-suspected)), context.rows(slice(-suspected, None))
    if before.size < MIN_BEFORE:
        return None
    fresh = infer(since)
    if not (fresh.acted_on.explained or fresh.fault):  # nothing accounts for them yet, so wait for more
        return None
    judge = dynamics_of(current)

    def misfit(estimate: TaskEstimate, rows: Transitions) -> float:
        """The geometric mean, always in the present estimate's standard deviations."""
        return (judge.surprise(rows, dynamics_of(estimate)) + 0.1).log().mean().exp().item()

    if misfit(current, since) < CONFLICT * misfit(fresh, since):
        return None
    if misfit(fresh, before) < CONFLICT * misfit(current, before):
        return None
    both = infer(Transitions.join([before.rows(slice(None, None, max(1, before.size // (2 * suspected)))), since]))
    is_one_task = max(misfit(both, since) / misfit(fresh, since), misfit(both, before) / misfit(current, before))
    return fresh if is_one_task > CONFLICT else None
