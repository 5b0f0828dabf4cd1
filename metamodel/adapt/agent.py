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
from numpy.typing import ArrayLike
from torch import Tensor

from ..config import Planner
from ..data.logs import Transitions
from ..errors import MetamodelError
from ..model.dynamics import TaskDynamics
from ..model.objective import Objective, Reward
from ..planners.checks import torch_defaults, whole_number
from ..planners.policy import Policy
from ..progress import Progress
from ..seeds import seed_for
from ..storage import blaming_contents, checked_path, nested, read_tensors, section, write_tensors
from .aims import default_planner, objective_of
from .change import MIN_BEFORE, ChangeDetector, since_change
from .context import EpisodeBuffer, Observer, is_due
from .estimator import RESIDUAL_ROWS
from .export import ExportedPolicy, export_onnx
from .knowledge import Knowledge
from .learning import learned
from .saving import knowledge_tensors, stored_knowledge
from .steering import Steering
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
        objective: Objective | None = None,
        quiet: bool = False,
    ) -> None:
        model = knowledge.model
        self.objective = objective = objective or Objective()
        self.planner = planner or default_planner(model, knowledge.estimate, objective)
        self.seed, self.reward, self.quiet = seed, objective.reward, quiet
        self.domain, self.device = model.world.domain, model.device
        self.domain.limit(self)
        self.bounds = objective.bounds or self.bounds
        self.steering = Steering(objective, self.planner)
        self.experience, self.detector = EpisodeBuffer(experience), ChangeDetector()
        self.counts = Counts(has_warned=knowledge.estimate.novelty.out_of_depth)
        self.revision: Revision | None = None
        self._work: Work[Knowledge | None] | None = None
        self._adopt(knowledge)

    @property
    @torch_defaults()
    def dynamics(self) -> TaskDynamics:
        """Its present model of the task."""
        dynamics = self.knowledge.model.dynamics([self.knowledge.estimate], self.reward)
        return dynamics.for_user(self.experience.latest()).facing(self.steering.latest_aim)

    @property
    @torch_defaults()
    def policy(self) -> ExportedPolicy:
        """Its present policy, with no planning, as a plain module from states (and any goal) to actions. It first
        learns one, if it has none for its reward."""
        self._ensure_policy()
        return ExportedPolicy(self.wired_policy, self.bounds)

    @property
    def wired_policy(self) -> Policy:
        return self.steering.policy

    def export(self, path: str | os.PathLike) -> None:
        """That policy as an ONNX file, with its past steps as an input and an output."""
        export_onnx(lambda: self.policy, self.domain.layout, checked_path("path", path))

    @property
    def changes(self) -> list[int]:
        """For each change of task that it has noticed, how many steps it had observed by then."""
        return list(self.counts.changes)

    @property
    def promised_return(self) -> float | None:
        """What the model expects of the next episode, since `learn`."""
        return self.knowledge.promised

    def act(
        self, obs: ArrayLike | Tensor, goal: ArrayLike | None = None, exogenous: ArrayLike | None = None
    ) -> np.ndarray:
        """The action for an observation. `goal` and `exogenous` are each [dim] for now, or [steps, dim] from now on."""
        if self.reward or goal is not None or exogenous is not None or self.domain.layout.exogenous:
            with torch_defaults():
                self.steering.look_ahead(goal, exogenous)
                if self.planner == "policy" and self.reward and not self.knowledge.taught:
                    self._ensure_policy()
                if self.steering.follows_policy and not self.knowledge.has_policy_for(self.reward):
                    self._adopt(self.knowledge)  # the reward has changed, and the policy would ignore that
        return super().act(obs)

    def decide(self, obs: Tensor) -> Tensor:
        return self.steering.decide(obs, self.quiet)

    def last_exogenous(self) -> Tensor | None:
        return self.steering.last_exogenous()

    @torch_defaults()
    def reset(self) -> None:
        """Call at the start of each episode. It first learns from any steps that it has not yet learned from."""
        if self.counts.seen > self.counts.learned_at:
            self.learn()
        self.steering.reset()

    @torch_defaults()
    def learn(self, updates: int | None = None) -> None:
        """From all that it has observed, with `updates` of the policy. If it is interrupted, the agent is as it was."""
        self._learn(updates, trains_policy=self.planner in ("policy", "guided"))

    def prepared(self) -> Self:
        """After a round of learning, if it needs a policy for the user's objective or its context is unfamiliar. A
        clone would stay until it has played."""
        model, estimate, controller = self.knowledge[:3]
        is_own = (self.reward or self.objective.limits) and not self.objective.has_goal
        needs_policy = is_own and self.planner in ("policy", "guided")
        if needs_policy or (estimate.novelty.out_of_depth and not model.is_clone(controller.net)):
            self.learn()
        return self

    def _learn(self, updates: int | None, trains_policy: bool) -> None:
        config, counts, goals = self.knowledge.model.config, self.counts, self.steering.goals
        updates = config.adapt.dyna_updates if updates is None else whole_number("updates", updates)
        played, objective = min(counts.seen - counts.learned_at, self.experience.size), self.steering.objective
        if objective.has_goal and goals is None:  # there is nothing to aim for yet
            played, objective, trains_policy = 0, Objective(), False
        given = self.experience.latest(), played, objective, goals, updates, self.seed
        self._adopt(learned(self.knowledge, *given, Progress(None, self.quiet, PATIENCE), trains_policy))
        self.counts = replace(counts, revised_at=counts.seen, learned_at=counts.seen)
        self.revision, self.detector = None, ChangeDetector()
        self.experience.end_episode()
        self._warn_once()

    def _ensure_policy(self) -> None:
        if self.objective.has_goal and self.steering.goals is None:
            raise MetamodelError(
                "the reward names a goal, and this agent has been given none: pass goal= to `act` first"
            )
        ignores_limits = self.objective.limits and self.knowledge.model.is_offline(self.knowledge.controller.net)
        if ignores_limits or not self.knowledge.has_policy_for(self.reward):
            self._learn(None, trains_policy=True)
        if not self.knowledge.has_policy_for(self.reward):
            raise MetamodelError(
                "no policy can be learned for this reward: it changes from call to call, or adapt.dyna_updates is 0"
            )

    @torch_defaults()
    def save(self, path: str | os.PathLike) -> None:
        """Its model, policy, estimate and experience, for `metamodel.load_agent`. The file is replaced atomically."""
        tensors, facts = knowledge_tensors(self.knowledge)
        tensors |= nested("experience", self.experience.latest()._asdict())
        tensors |= nested("steering", self.steering.tensors())
        own: dict[str, Any] = {"planner": self.planner, "seed": self.seed, "has_own_reward": self.reward is not None}
        own |= {"counts": asdict(self.counts), "detector": asdict(self.detector), "revision": self.revision}
        own |= {"limits": self.objective.ranges}
        write_tensors(checked_path("path", path), "an agent", tensors, {**facts, **own})

    @staticmethod
    def load(path: Path, reward: Reward | None, device: torch.device) -> "AdaptiveAgent":
        tensors, facts = read_tensors(path, "an agent")
        tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
        with blaming_contents(path):
            knowledge = stored_knowledge(tensors, facts, device)
            experience = Transitions(**section("experience", tensors))
            planner, seed, had_own_reward = facts["planner"], facts["seed"], facts["has_own_reward"]
            limits = dict(facts["limits"])
        if had_own_reward and reward is None:
            raise MetamodelError(f"the agent in {path} had a reward of its own: pass the same function as reward=")
        if reward is not None and not had_own_reward:
            raise MetamodelError(f"the agent in {path} acted for the learned reward: leave `reward` out")
        agent = AdaptiveAgent(knowledge, experience, planner, seed, objective_of(knowledge.model, reward, limits))
        with blaming_contents(path):
            agent.counts, agent.detector = Counts(**facts["counts"]), ChangeDetector(**facts["detector"])
            agent.revision = Revision(*facts["revision"]) if facts["revision"] else None
            agent.steering.restore(section("steering", tensors))
        agent._work = agent._taken_up(agent.revision) if agent.revision else None
        return agent

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_work": None}

    @torch.no_grad()
    def record(self, step: Transitions, running: np.ndarray) -> None:
        counts, detector = self.counts, self.detector
        if not (step := self.steering.observed(step)).size:
            return
        self.experience.append(step)
        counts.seen += 1
        if self.knowledge.model.config.adapt.changes and (counts.seen - counts.learned_at) % JUDGED_TOGETHER == 0:
            detector.update(self.steering.dynamics, self.experience.latest(JUDGED_TOGETHER))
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
        self.steering.adopt(knowledge, self.experience.latest(WARNING_ROWS), seed_for(self.seed, self.counts.seen))
        self.knowledge = knowledge

    def _warn_once(self) -> None:
        estimate = self.knowledge.estimate
        if estimate.novelty.out_of_depth and estimate.rows >= WARNING_ROWS and not self.counts.has_warned:
            self.counts.has_warned = True
            if not self.quiet:
                warnings.warn(estimate.warning(), stacklevel=2)
