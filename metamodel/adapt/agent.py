"""An agent in one task, at two speeds.

every step     observe -> one step on the task's estimate -> the policy, told that estimate, or a planner -> act
between runs   learn   -> fine-tune the ensemble on all that it has seen -> improve the policy in it
"""

import os
import warnings
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..adapters.export import ExportedPolicy, export_onnx
from ..adapters.limit_trial import holds_limits
from ..checkpoint import model_tensors, packed
from ..config import Planner
from ..data.buffer import EpisodeBuffer
from ..data.logs import Transitions
from ..errors import MetamodelError
from ..model.dynamics import TaskDynamics
from ..model.reward import Objective, Outlook
from ..model.task import TaskEstimate
from ..planners.actor_critic import ActorCritic
from ..planners.checks import torch_defaults, whole_number
from ..planners.limits import LimitWarning
from ..planners.policy import Policy
from ..progress import Progress
from ..seeds import torch_rng
from ..storage import checked_path, write_tensors
from .change import BATCH, Tracker
from .choice import Trials
from .context import Observer, is_due, no_context
from .control import Controller, Pilot
from .imagination import first_states
from .learn import EXPLORATION, Episodes, learned, without_glitches
from .objective import default_planner, for_set_points, likely_goals
from .trained import TrainedModel

LEAST_NEW = 50  # steps: `reset` learns from so many, or from half a logged episode if that is shorter
PATIENCE = 3.0  # seconds of learning before its progress is shown
OVERSTEPS = (
    "in the model, the policy does not keep within the limits. Call `learn` with more updates and try again, or "
    "control with `act`, which plans within them"
)


@dataclass
class Counts:
    seen: int = 0
    """Steps observed."""
    learned_at: int = 0
    """At the last round of learning, or at the start of the present task."""
    planned_at: int = 0
    """When the planner's model was last fitted."""
    changes: list[int] = field(default_factory=list)
    has_warned: bool = False


class AdaptiveAgent(Observer):
    """It revises its estimate of the task as it observes, notices a change, and learns between episodes."""

    def __init__(
        self,
        model: TrainedModel,
        estimate: TaskEstimate,
        context: Transitions,
        planner: Planner | None,
        seed: int,
        objective: Objective | None = None,
        quiet: bool = False,
    ) -> None:
        # The task is always told through the model of the logs, so that what is familiar never drifts.
        self.trained, self.model, self.seed, self.quiet = model, model, seed, quiet
        self.objective = objective = objective or Objective()
        self.planner = planner or default_planner(model, estimate, objective)
        if objective.has_goal:
            self.trained = self.model = model = for_set_points(model)
        self.domain, self.device = model.world.domain, model.device
        self.domain.limit(self)
        self.bounds = objective.bounds or self.bounds
        self.tracker, self.trials = Tracker(model.estimator, estimate, context), Trials()
        self.counts = Counts(has_warned=estimate.novelty.out_of_depth)
        is_plain = objective.is_plain and self.planner != "gradient" and not self.domain.layout.exogenous
        self.pilot = (Pilot if is_plain else Controller)(model, self.planner, objective, seed)
        self._plan(estimate)
        self._rewire()

    @property
    @torch_defaults()
    @torch.no_grad()
    def dynamics(self) -> TaskDynamics:
        """Its present model of the task."""
        goals, dynamics = self.pilot.goals, self.model.dynamics([self._corrected()], self.objective.reward)
        return dynamics.for_user(self.tracker.present()).facing(Outlook(None if goals is None else goals[None, :1]))

    @property
    def experience(self) -> EpisodeBuffer:
        return self.tracker.experience

    @property
    def net(self) -> ActorCritic:
        """The policy that plays."""
        return self.trials.playing or self.model.offline_policy(self.tracker.estimate)

    @property
    @torch_defaults()
    def policy(self) -> ExportedPolicy:
        """Its present policy, with no planning and no noise, as a plain module from states (and any goal) to actions.
        It first learns one for its reward and limits if need be, and warns if that oversteps them in the model."""
        return self._tried_policy(must_hold=False)

    def export(self, path: str | os.PathLike) -> None:
        """That policy as an ONNX file, with its past steps as an input and an output. It must hold its limits."""
        export_onnx(lambda: self._tried_policy(must_hold=True), self.domain.layout, checked_path("path", path))

    @property
    def changes(self) -> list[int]:
        """For each change of task that it has noticed, how many steps it had observed by then."""
        return list(self.counts.changes)

    @property
    def promised_return(self) -> float | None:
        """What the model expects of the next episode, since `learn`."""
        return None if self.trials.promised is None else self.trials.promised * self.trials.steps

    def act(
        self, obs: ArrayLike | Tensor, goal: ArrayLike | None = None, exogenous: ArrayLike | None = None
    ) -> np.ndarray:
        """The action for an observation. `goal` and `exogenous` are each [dim] for now, or [steps, dim] from now on."""
        with torch_defaults():
            self.pilot.look_ahead(goal, exogenous)
            if self.planner == "policy" and self.objective.reward and not self.trials.learned_for:
                self._ensure_policy()
        return super().act(obs)

    def decide(self, obs: Tensor) -> Tensor:
        recent, policy = self.pilot.recent, self.wired_policy
        is_observing = recent.action is not None and not recent.is_open
        action = self.pilot.decide(obs, policy if self.planner != "gradient" and self._has_policy() else None)
        if self.trials.explores and is_observing:  # or it would learn nothing by it
            action = policy.with_noise(action, EXPLORATION, torch_rng(self.seed, self.counts.seen, device=self.device))
        recent.action, recent.is_open = action.clamp(*policy.bounds), True
        return recent.action

    def last_exogenous(self) -> Tensor | None:
        forecast = self.pilot.outlook.exogenous
        return forecast[:1] if self.pilot.recent.is_open and forecast is not None else None

    @torch.no_grad()
    def record(self, step: Transitions, running: np.ndarray) -> None:
        counts, pilot = self.counts, self.pilot
        if not (step := pilot.recent.observed(step, pilot.at_rest)).size:
            return
        counts.seen, before = counts.seen + 1, self.tracker.estimate
        if since := self.tracker.add(step):
            counts.changes.append(counts.seen)
            counts.learned_at, counts.has_warned = max(counts.learned_at, counts.seen - since), False
            self.model, self.trials = self.trained, self.trials.without_returns()
        if self.tracker.estimate is not before:
            self._rewire()
        if pilot.searches and (since or is_due(counts.seen - counts.planned_at, pilot.dynamics.estimates[0].rows)):
            counts.planned_at = counts.seen
            self._plan()
        self._warn_once()

    @torch_defaults()
    def reset(self) -> None:
        """Call at the start of each episode. It first learns, if it has observed enough that is new."""
        self.experience.end_episode()
        half_an_episode = int(self.model.memory.episodes[1].median()) // 2 + 1
        if self.counts.seen - self.counts.learned_at >= min(LEAST_NEW, half_an_episode):
            self.learn()
        self.pilot.reset()

    @torch_defaults()
    def learn(self, updates: int | None = None) -> None:
        """From all that it has observed, with `updates` of the policy. If it is interrupted, the agent is as it was."""
        self._learn(updates, trains_policy=self.planner in ("policy", "guided"))

    def prepared(self) -> Self:
        """After a round of learning, if it needs a policy for the user's objective. An unfamiliar context gets a short
        round, unless validation found learning in this model to be of no use."""
        if not (self.objective.is_plain or self.objective.has_goal) and self.planner in ("policy", "guided"):
            self.learn()
        elif not self.tracker.estimate.is_familiar and self.model.policy is not self.model.clone:
            self.learn(-(-self.model.config.adapt.dyna_updates // 3))
        return self

    @torch_defaults()
    def save(self, path: str | os.PathLike) -> None:
        """Its model, policy, estimate and experience, for `metamodel.load_agent`. The file is replaced atomically."""
        state = {
            "planner": self.planner,
            "seed": self.seed,
            "has_own_reward": self.objective.reward is not None,
            "limits": self.objective.ranges,
            "world": self.model.world.state_dict(),
            "usual": self.model.usual,
            "radius": self.model.radius,
            "counts": asdict(self.counts),
            "tracker": self.tracker.state(),
            "trials": self.trials.state(self.trained.policy, self.trained.clone),
            "planned_with": self.pilot.dynamics.estimates[0],
            "pilot": self.pilot.state(),
        }
        tensors, facts = model_tensors(self.trained)
        facts["agent"] = packed(state, "agent", tensors)
        write_tensors(checked_path("path", path), "an agent", tensors, facts)

    @staticmethod
    def restored(model: TrainedModel, state: dict[str, Any], objective: Objective) -> "AdaptiveAgent":
        """From what `save` stored."""
        estimate, world = TaskEstimate.restored(state["planned_with"]), deepcopy(model.world)
        agent = AdaptiveAgent(model, estimate, no_context(world.domain), state["planner"], state["seed"], objective)
        world.load_state_dict(state["world"])
        agent.model = replace(model, world=world, radius=state["radius"], usual=state["usual"])
        agent.counts = Counts(**state["counts"])
        agent.tracker.restore(state["tracker"])
        agent._plan(estimate if estimate.residual else None)
        agent.trials = Trials.restored(state["trials"], model.policy, model.clone)
        agent.pilot.restore(state["pilot"])
        agent._rewire()
        return agent

    def _rewire(self) -> None:
        """Tells the policy that plays the present estimate."""
        self.wired_policy: Policy = self.model.wired([self.tracker.estimate], self.net)
        self.wired_policy.bounds = self.objective.bounds or self.wired_policy.bounds

    def _learn(self, updates: int | None, trains_policy: bool) -> None:
        tracker, counts, reward, goals = self.tracker, self.counts, self.objective.reward, self.pilot.goals
        updates = self.model.config.adapt.dyna_updates if updates is None else whole_number("updates", updates)
        has_aim = goals is not None or not self.objective.has_goal
        objective = self.pilot.objective if trains_policy and has_aim else None
        goals = likely_goals(reward, goals) if objective and reward and goals is not None else None
        estimate, rows = tracker.views[tracker.estimate.symmetry], tracker.present()
        played, progress = min(counts.seen - counts.learned_at, rows.size), Progress(None, self.quiet, PATIENCE)
        episodes = Episodes(
            without_glitches(rows, self.domain, self.quiet), rows.rows(slice(rows.size - played, None)), self.net
        )
        estimate = tracker.estimator.converged(estimate, episodes.rows) if episodes.rows.size else estimate
        if updates:
            self.model, self.trials = learned(
                self.trained,
                self.model.radius,
                self.trials,
                estimate,
                episodes,
                objective,
                goals,
                updates,
                self.seed,
                progress,
            )
        counts.learned_at = counts.planned_at = counts.seen
        self.experience.end_episode()
        tracker.adopt(estimate)
        self._rewire()
        self._plan()
        self._warn_once()

    def _plan(self, estimate: TaskEstimate | None = None) -> None:
        """Gives the pilot a model. Only a search needs a residual."""
        estimate = estimate or (self._corrected() if self.pilot.searches else self.tracker.estimate)
        self.pilot.plan_in(self.model, estimate, self.experience.latest(BATCH))

    @torch.no_grad()
    def _corrected(self) -> TaskEstimate:
        estimate = self.tracker.estimate
        return estimate if estimate.residual else self.model.estimator.corrected(estimate, self.tracker.present())

    def _has_policy(self) -> bool:
        """For its reward as it now is: a set point may have moved inside the function."""
        return not self.objective.reward or self.objective.reward.matches(self.trials.learned_for)

    def _ensure_policy(self) -> None:
        if self.objective.has_goal and self.pilot.goals is None:
            raise MetamodelError(
                "the reward names a goal, and this agent has been given none: pass goal= to `act` first"
            )
        if not self._has_policy() or (self.objective.limits and not self.trials.playing):
            self._learn(None, trains_policy=True)
        if not self._has_policy():
            raise MetamodelError(
                "no policy can be learned for this reward: it changes from call to call, or adapt.dyna_updates is 0"
            )

    def _tried_policy(self, must_hold: bool) -> ExportedPolicy:
        self._ensure_policy()
        policy, (reward, limits, *_), goals = ExportedPolicy(self.wired_policy), self.pilot.objective, self.pilot.goals
        if not limits:
            return policy
        goals = likely_goals(reward, goals) if reward and goals is not None else None
        dynamics, starts = self.model.dynamics([self._corrected()]), first_states(self.model.memory.data)
        if not holds_limits(policy, dynamics, limits, starts, goals):
            if must_hold:
                raise MetamodelError(OVERSTEPS)
            warnings.warn(OVERSTEPS, LimitWarning, stacklevel=4)
        return policy

    def _warn_once(self) -> None:
        estimate = self.tracker.estimate
        if estimate.novelty.out_of_depth and estimate.rows >= BATCH and not self.counts.has_warned:
            self.counts.has_warned = True
            if not self.quiet:
                warnings.warn(estimate.warning(), stacklevel=2)
