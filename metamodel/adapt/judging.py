"""Real returns have the last word: on which policy stays, and how boldly it acts."""

from typing import NamedTuple

from ..data.logs import Transitions
from ..model.dynamics import TaskDynamics
from ..planners.support import Ground
from .knowledge import Episode, Knowledge

CLEARLY_LESS = 0.15  # of a return
TEACHING_ROWS, TEACHING_SHARE = 50, 0.25  # an episode teaches if it lasts so long, or that share of a logged one
GENTLER, BOLDER, GENTLEST = 0.5, 1.4, 0.1  # factors on the boldness after one that did not and one that did


class Verdict(NamedTuple):
    best: Episode | None
    goes_back: bool
    """The best episode's controller is to play the next one."""
    boldness: float
    steps: int
    """That the next episode is expected to last."""


def judged(known: Knowledge, dynamics: TaskDynamics, ground: Ground, experience: Transitions, played: int) -> Verdict:
    """The last `played` rows are an episode by `known.controller`."""
    settings, lengths = known.model.config.adapt, known.model.memory.episodes[1]
    verdict = Verdict(known.best, False, known.controller.boldness, int(lengths.max()))
    if not played:
        return verdict
    last = _episode(known, dynamics, ground, experience.rows(slice(-played, None)), int(lengths.median()))
    if settings.caution:
        boldness = verdict.boldness * (GENTLER if last.cut_short else BOLDER)
        verdict = verdict._replace(boldness=min(1.0, max(GENTLEST, boldness)))
    best, is_worse = _compared(last, known.best, ground)
    goes_back = is_worse and settings.rollback
    return Verdict(
        best,
        goes_back,
        best.controller.boldness if goes_back else verdict.boldness,
        max(played, verdict.steps) if last.terminated else played,
    )


def is_clearly_less(earned: float, other: float, steps: int, worst_reward: float, share: float = CLEARLY_LESS) -> bool:
    """By that share of the other return, or of what it is above the worst: an offset in the reward hides no loss."""
    return other - earned > share * min(abs(other), abs(other - steps * worst_reward))


def _episode(known: Knowledge, dynamics: TaskDynamics, ground: Ground, rows: Transitions, usual_steps: int) -> Episode:
    rewards = dynamics.rewards(rows)[0]
    rewards = rewards if dynamics.own_reward else rows.reward.where(rows.reward.isfinite(), rewards)
    taught, terminated = ground.support.known(rows.obs) > 0.5, bool(rows.terminated[-1])
    is_brief = taught.sum() < min(TEACHING_ROWS, TEACHING_SHARE * usual_steps) and (terminated or not taught[-1])
    paid = rewards.sum() >= usual_steps * ground.rewards.mean()  # then an early end is no failure, as at a goal
    return Episode(known.controller, rewards, terminated, cut_short=bool(is_brief and not paid))


def _compared(last: Episode, best: Episode | None, ground: Ground) -> tuple[Episode, bool]:
    """The best episode so far, and whether the last one earned clearly less. A controller is known by its latest."""
    if best is None or best.cut_short or best.controller == last.controller:
        return last, False
    # Only as far as both went. After a termination, there is nothing more to earn.
    steps = min((len(each.rewards) for each in (last, best) if not each.terminated), default=None)
    ours, theirs = (each.rewards[:steps].sum().item() for each in (last, best))
    if ours < theirs:
        return best, is_clearly_less(ours, theirs, len(best.rewards[:steps]), ground.worst_reward)
    return last if last.terminated or 2 * len(last.rewards) > len(best.rewards) else best, False
