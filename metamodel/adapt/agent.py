"""An agent in one task, at two speeds.

every step     observe -> a little work on the task's estimate -> the policy, told that estimate -> plan -> act
between runs   learn   -> fine-tune the ensemble on all that it has seen -> improve the policy in it
"""

import os
import warnings
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..config import Planner
from ..data.logs import Transitions
from ..errors import MetamodelError
from ..model.dynamics import Reward, TaskDynamics
from ..planners.checks import torch_defaults, whole_number
from ..progress import Progress
from ..seeds import seed_for
from ..storage import blaming_contents, checked_path, nested, read_tensors, section, write_tensors
from .change import MIN_BEFORE, ChangeDetector, since_change
from .context import EpisodeBuffer, Observer, is_due
from .estimator import RESIDUAL_ROWS
from .knowledge import Knowledge
from .learning import learned
from .reward import CheckedReward
from .saving import knowledge_tensors, stored_knowledge
from .wiring import ExportedPolicy
from .work import STEP_ROWS, Work

JUDGED_TOGETHER = 3  # steps: the model takes hardly longer over a few rows than over one
URGENCY = 2  # times the usual work of a step, while a change of task is suspected
WARNING_ROWS = 16  # fewer say too little to warn of
PATIENCE = 3.0  # seconds of learning before its progress is shown


class Revision(NamedTuple):
    """Work on the estimate that is spread over steps. It follows from these alone, so it can be taken up again."""

    begun: int  # at this many steps seen
    suspected: int  # the rows since a suspected change of task, or 0
    pieces: int = 0  # done so far


@dataclass
class Counts:
    seen: int = 0
    """Steps observed."""
    revised_at: int = 0
    learned_at: int = 0
    changes: list[int] = field(default_factory=list)
    has_warned: bool = False


class AdaptiveAgent(Observer):
    """It revises its estimate of the task as it observes, forgets what came before a change, and learns between
    episodes."""

    def __init__(
        self,
        knowledge: Knowledge,
        experience: Transitions,
        planner: Planner | None,
        seed: int,
        reward: Reward | None = None,
        quiet: bool = False,
    ) -> None:
        model = knowledge.model
        # A reward of the user's own gets a policy of its own, whatever planner suited the learned one.
        self.planner = planner or ("guided" if reward and model.default_planner == "mpc" else model.default_planner)
        self.seed, self.reward, self.quiet = seed, reward, quiet
        self.domain, self.device = model.world.domain, model.device
        self.domain.limit(self)
        self.experience, self.detector = EpisodeBuffer(experience), ChangeDetector()
        self.counts = Counts(has_warned=knowledge.estimate.novelty.out_of_depth)
        self.revision: Revision | None = None
        self._work: Work[Knowledge | None] | None = None
        self._adopt(knowledge)

    @property
    @torch_defaults()
    def dynamics(self) -> TaskDynamics:
        """Its present model of the task."""
        return self.knowledge.model.dynamics([self.knowledge.estimate], self.reward).for_user(self.experience.latest())

    @property
    @torch_defaults()
    def policy(self) -> ExportedPolicy:
        """Its present policy, with no planning, as a plain module from observations to actions."""
        if self.reward and self.knowledge.model.is_offline(self.knowledge.controller.net):
            raise MetamodelError("this agent has not learned a policy for its reward; leave `planner` out")
        return ExportedPolicy(self.wired_policy)

    @property
    def changes(self) -> list[int]:
        """For each change of task that it has noticed, how many steps it had observed by then."""
        return list(self.counts.changes)

    @property
    def promised_return(self) -> float | None:
        """What the model expects of the next episode, since `learn`."""
        return self.knowledge.promised

    def decide(self, obs: Tensor) -> Tensor:
        return self.inner.decide(obs)

    @torch_defaults()
    def reset(self) -> None:
        """Call at the start of each episode. It first learns from any steps that it has not yet learned from."""
        if self.counts.seen > self.counts.learned_at:
            self.learn()
        self.inner.reset()

    @torch_defaults()
    def learn(self, updates: int | None = None) -> None:
        """From all that it has observed, with `updates` of the policy. If it is interrupted, the agent is as it was."""
        settings, counts = self.knowledge.model.config.adapt, self.counts
        updates = settings.dyna_updates if updates is None else whole_number("updates", updates)
        played = min(counts.seen - counts.learned_at, self.experience.size)
        given = self.experience.latest(), played, self.reward, updates, self.seed, Progress(None, self.quiet, PATIENCE)
        self._adopt(learned(self.knowledge, *given, trains_policy=self.planner != "mpc"))
        self.counts = replace(counts, revised_at=counts.seen, learned_at=counts.seen)
        self.revision, self.detector = None, ChangeDetector()
        self.experience.end_episode()
        self._warn_once()

    def prepared(self) -> Self:
        """After a round of learning, if its reward is the user's own or its context is unfamiliar."""
        if self.reward or self.knowledge.estimate.novelty.out_of_depth:
            self.learn()
        return self

    @torch_defaults()
    def save(self, path: str | os.PathLike) -> None:
        """Its model, policy, estimate and experience, for `metamodel.load_agent`. The file is replaced atomically."""
        tensors, facts = knowledge_tensors(self.knowledge)
        tensors |= nested("experience", self.experience.latest()._asdict()) | nested("search", self.inner.state())
        own: dict[str, Any] = {"planner": self.planner, "seed": self.seed, "has_own_reward": self.reward is not None}
        own |= {"counts": asdict(self.counts), "detector": asdict(self.detector), "revision": self.revision}
        write_tensors(checked_path("path", path), "an agent", tensors, {**facts, **own})

    @staticmethod
    def load(path: Path, reward: Reward | None, device: torch.device) -> "AdaptiveAgent":
        tensors, facts = read_tensors(path, "an agent")
        tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
        with blaming_contents(path):
            knowledge = stored_knowledge(tensors, facts, device)
            experience = Transitions(**section("experience", tensors))
            planner, seed, had_own_reward = facts["planner"], facts["seed"], facts["has_own_reward"]
        if had_own_reward and reward is None:
            raise MetamodelError(f"the agent in {path} had a reward of its own: pass the same function as reward=")
        if reward is not None and not had_own_reward:
            raise MetamodelError(f"the agent in {path} acted for the learned reward: leave `reward` out")
        checked = None if reward is None else CheckedReward(reward, knowledge.model.memory.data)
        agent = AdaptiveAgent(knowledge, experience, planner, seed, checked)
        with blaming_contents(path):
            agent.counts, agent.detector = Counts(**facts["counts"]), ChangeDetector(**facts["detector"])
            agent.revision = Revision(*facts["revision"]) if facts["revision"] else None
            agent.inner.restore(section("search", tensors))
        agent._work = agent._taken_up(agent.revision) if agent.revision else None
        return agent

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_work": None}

    @torch.no_grad()
    def record(self, step: Transitions, running: np.ndarray) -> None:
        counts, detector = self.counts, self.detector
        self.experience.append(step)
        counts.seen += 1
        if self.knowledge.model.config.adapt.changes and (counts.seen - counts.learned_at) % JUDGED_TOGETHER == 0:
            detector.update(self._expected, self.experience.latest(JUDGED_TOGETHER))
        is_testing = self.revision and self.revision.suspected
        if detector.suspects and not is_testing and self.experience.size - detector.rows >= MIN_BEFORE:
            detector.tested = detector.rows
            self.revision, self._work = Revision(counts.seen, min(detector.rows, RESIDUAL_ROWS // 2)), None
        elif not self.revision and is_due(counts.seen - counts.revised_at, self.knowledge.estimate.rows):
            counts.revised_at = counts.seen
            self.revision, self._work = Revision(counts.seen, 0), None
        self._work_a_little()

    @torch.no_grad()
    def _taken_up(self, revision: Revision) -> Work[Knowledge | None]:
        """Its work, from where it has got to."""
        since = self.counts.seen - revision.begun
        rows = self.experience.latest(RESIDUAL_ROWS + since)
        work = self._revise(rows.rows(slice(rows.size - since)), revision.suspected)
        for _ in range(revision.pieces):
            next(work)
        return work

    def _revise(self, rows: Transitions, suspected: int) -> Work[Knowledge | None]:
        known = self.knowledge
        if not suspected:
            return known.revised((yield from known.model.estimator.update(rows, known.estimate)))
        if (fresh := (yield from since_change(known.model, known.estimate, rows, suspected))) is None:
            return None
        return (yield from known.after_change(fresh, rows.rows(slice(-suspected, None)), self.reward, self.seed))

    def _work_a_little(self) -> None:
        spent = 0
        while (revision := self.revision) and spent < STEP_ROWS * (URGENCY if revision.suspected else 1):
            work, self._work = self._work or self._taken_up(revision), None  # an interrupted piece leaves it broken
            try:
                spent += next(work)
                self.revision, self._work = revision._replace(pieces=revision.pieces + 1), work
            except StopIteration as done:
                self.revision = None
                if done.value:
                    self._conclude(revision, done.value)

    def _conclude(self, revision: Revision, knowledge: Knowledge) -> None:
        counts = self.counts
        if revision.suspected:
            self.experience.keep(revision.suspected + counts.seen - revision.begun)
            counts.changes.append(counts.seen)
            counts.revised_at, counts.has_warned, self.detector = revision.begun, False, ChangeDetector()
        self._adopt(knowledge)
        self._warn_once()

    def _adopt(self, knowledge: Knowledge) -> None:
        model, estimates, (net, boldness) = knowledge.model, [knowledge.estimate], knowledge.controller
        expected, policy = model.dynamics(estimates, self.reward), model.wired(estimates, net, boldness)
        # With no policy for the user's own reward, there is nothing to guide a search.
        name = "mpc" if self.reward and model.is_offline(net) and self.planner == "guided" else self.planner
        self.inner = model.planner(name, expected, policy, seed_for(self.seed, self.counts.seen))
        self.knowledge, self._expected, self.wired_policy = knowledge, expected, policy

    def _warn_once(self) -> None:
        estimate = self.knowledge.estimate
        if estimate.novelty.out_of_depth and estimate.rows >= WARNING_ROWS and not self.counts.has_warned:
            self.counts.has_warned = True
            if not self.quiet:
                warnings.warn(estimate.warning(), stacklevel=2)
