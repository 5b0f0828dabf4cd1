"""Which policy plays, and how far the model is trusted: real returns decide both."""

from typing import Any, NamedTuple

from torch import Tensor

from ..model.dynamics import worst_reward
from ..model.reward import Fingerprint
from ..planners.actor_critic import ActorCritic

RADII = (1.25, 2.5, 5.0)  # of trust, among which validation picks. With no environment, the middle one holds
LOSS = 0.2  # the share of a return that a bad trial loses. A promise is kept to within half of that
WIDER, NARROWER = 1.4, 0.5  # factors on the radius, after a promise that was kept and after a bad trial


class Trials(NamedTuple):
    """An agent's policies, and what it knows of them. Returns are counted as the mean reward of a step."""

    playing: ActorCritic | None = None
    """Before the first round of learning it is none, and the offline policy that suits the estimate plays."""
    newest: ActorCritic | None = None
    """The learner goes on from it."""
    best: ActorCritic | None = None
    best_reward: float = 0.0
    clone_has_played: bool = False
    promised: float | None = None
    """What the model expects of the one that plays, over `steps`."""
    steps: int = 0
    explores: bool = False
    """Its model is poor: no policy has come near the promise, or near a modest return."""
    rounds: int = 0
    learned_for: Fingerprint | None = None
    """The user's reward, as it was when the policies learned for it."""

    def without_returns(self) -> "Trials":
        """For a new task or a new reward."""
        return self._replace(best=None, clone_has_played=False, promised=None, explores=False)

    def state(self, *offline: ActorCritic) -> dict[str, Any]:
        """What `restored` takes. Each policy is known by its place among the `offline` ones and the learned ones."""
        learned = [net for net in dict.fromkeys(self[:3]) if net and net not in offline]
        places = {
            name: net and [*offline, *learned].index(net) for name, net in zip(self._fields, self[:3], strict=False)
        }
        return self._asdict() | places | {"learned": [net.state_dict() for net in learned]}

    @staticmethod
    def restored(state: dict[str, Any], *offline: ActorCritic) -> "Trials":
        nets = dict(enumerate([*offline, *map(offline[0].with_weights, state.pop("learned"))]))
        state |= {name: nets.get(state[name]) for name in Trials._fields[:3]}
        state["learned_for"] = state["learned_for"] and Fingerprint(**state["learned_for"])
        return Trials(**state)


class Verdict(NamedTuple):
    trials: Trials
    fallback: ActorCritic | None
    """After a bad trial: the policy that plays next, and that the learner goes back to."""
    radius: float


class Rewards(NamedTuple):
    """What a step of the logs would earn in a task. Returns are compared on this scale, so units change nothing."""

    worst: float
    mean: float

    @staticmethod
    def of(rewards: Tensor, can_end: bool) -> "Rewards":
        return Rewards(worst_reward(rewards.flatten(), can_end).item(), rewards.mean().item())

    @property
    def modest(self) -> float:
        return (self.worst + self.mean) / 2

    def falls_short(self, earned: float, other: float, share: float) -> bool:
        """By that share of the way from the other to the worst. Returns under a modest one hardly differ."""
        return other - earned > share * (max(other, self.modest) - self.worst)


def judged(
    trials: Trials,
    played: ActorCritic,
    earned: float,
    rewards: Rewards,
    untried: dict[ActorCritic, float],
    radius: float,
) -> Verdict:
    """After `played` has `earned` so much a step. A policy is worth its real returns; and one that is `untried`, what
    the model promises of it."""
    if trials.best is played:
        trials = trials._replace(best_reward=(trials.best_reward + earned) / 2)
    elif trials.best is None or earned > trials.best_reward:
        trials = trials._replace(best=played, best_reward=earned)
    worths = {trials.best: trials.best_reward} | untried
    leader, promised = max(worths, key=worths.__getitem__), trials.promised
    if promised is not None:
        trials = trials._replace(
            explores=rewards.falls_short(trials.best_reward, max(promised, rewards.modest), 2 * LOSS)
        )
    if leader is not played and rewards.falls_short(earned, worths[leader], LOSS):
        return Verdict(trials, leader, max(RADII[0], NARROWER * radius))
    if promised is None:
        return Verdict(trials, None, radius)
    if rewards.falls_short(earned, promised, LOSS):
        return Verdict(trials, None, min(radius, RADII[1]))
    return Verdict(trials, None, radius if rewards.falls_short(earned, promised, LOSS / 2) else WIDER * radius)
