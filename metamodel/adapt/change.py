"""Notice that the task has changed. A CUSUM (Page, 1954) of the model's surprise raises a suspicion; it is a change
only if the rows before and since cannot be of one task. Otherwise the agent has merely come somewhere new."""

from dataclasses import dataclass
from math import log

import torch
from torch import Tensor

from ..data.logs import Transitions
from ..model.dynamics import TaskDynamics
from ..model.estimate import TaskEstimate
from .trained import TrainedModel
from .work import CALL_ROWS, Work, in_pieces

USUAL = 3.0  # a mean squared standard score above this counts towards a suspicion, and one below it against
STRIDE, SUSPICIOUS = 1.5, 9.0  # the most that a step moves the sum, so that one impact is not enough; and its limit
MIN_BEFORE, MOST_ROWS = 20, 200  # with fewer rows before it there is no settled estimate; and those judged on each side
CONFLICT = 4.0  # how many times worse each side's rows must be predicted by an estimate from the other side
REWARD_SLACK = 0.2  # of its spread. No residual corrects the reward, and far from the training tasks it errs so much


@dataclass
class ChangeDetector:
    total: float = 0.0
    rows: int = 0
    """Since the sum was last 0."""
    tested: int = 0
    """`rows` at the last suspicion. The next one waits for twice as many."""

    def update(self, dynamics: TaskDynamics, rows: Transitions) -> None:
        for surprise in _surprise(dynamics, *dynamics.judge(rows)).tolist():
            step = min(STRIDE, max(-STRIDE, log(surprise / USUAL + 1e-9)))
            self.total, self.rows = min(SUSPICIOUS, self.total + step), self.rows + 1
            if self.total <= 0:
                self.total, self.rows, self.tested = 0.0, 0, 0

    @property
    def suspects(self) -> bool:
        return self.total >= SUSPICIOUS and self.rows >= 2 * self.tested


def since_change(
    model: TrainedModel, current: TaskEstimate, context: Transitions, suspected: int
) -> Work[TaskEstimate | None]:
    """The estimate from the last `suspected` rows alone, if those are of another task than the rows before them."""
    before, since = context.rows(slice(-suspected)), context.rows(slice(-suspected, None))
    fresh = yield from model.estimator.update(since)
    if not (fresh.explained or fresh.fault):  # nothing accounts for them yet, so wait for more
        return None
    before, since = (rows.rows(slice(None, None, -(-rows.size // MOST_ROWS))) for rows in (before, since))
    rows, judge = Transitions.join([before, since]), model.dynamics([current])

    def judged(estimate: TaskEstimate) -> Work[Tensor]:
        dynamics = model.dynamics([estimate])
        yield CALL_ROWS
        return (yield from in_pieces(rows.size, 2, lambda some: torch.stack(dynamics.judge(rows.rows(some)))))

    variances = (yield from judged(current))[1]

    def misfits(estimate: TaskEstimate) -> Work[Tensor]:
        """Before and since: geometric means, always in the present estimate's standard deviations."""
        logs = (_surprise(judge, (yield from judged(estimate))[0], variances) + 0.1).log()
        return torch.stack([part.mean().exp() for part in logs.split([before.size, since.size])])

    old, new = (yield from misfits(current)), (yield from misfits(fresh))
    if old[1] < CONFLICT * new[1] or new[0] < CONFLICT * old[0]:
        return None
    some_before = before.rows(slice(None, None, max(1, before.size // (2 * since.size))))
    both = yield from misfits((yield from model.estimator.update(Transitions.join([some_before, since]))))
    return fresh if max(both[0] / old[0], both[1] / new[1]) > CONFLICT else None


def _surprise(dynamics: TaskDynamics, errors: Tensor, variances: Tensor) -> Tensor:
    """[rows] the mean squared standard score of the change of state, or the reward's if that is more."""
    squares, moving = errors.square(), dynamics.world.domain.moving
    of_state = (squares / variances)[:, :-1] @ moving / moving.sum().clamp(min=1)
    of_reward = squares[:, -1] / (variances[:, -1] + REWARD_SLACK**2)
    return of_state if dynamics.world.structure.reward == "shared" else torch.maximum(of_state, of_reward)
