"""From an estimate of the task to actions, and from what the agent then observes to a better estimate."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ..config import Config, Planner
from ..data.logs import Logs, Transitions
from ..errors import MetamodelError
from ..planners.actor_critic import ActorCritic
from ..planners.checks import torch_defaults
from ..planners.mpc import MPC
from ..planners.policy import Agent
from ..progress import Progress
from ..seeds import seed_for, torch_rng
from .change import Cusum, since_change
from .controller import Controller, EitherAgent, ExportedPolicy, WiredPolicy
from .dynamics import Reward, TaskDynamics
from .inference import Inference, TaskEstimate
from .online import GrowingContext, OnlineAgent
from .practice import Practice, improved

WIDE_NOISE = 0.4  # of a guided search, where the policy is least to be trusted
JUDGED_TOGETHER = 3  # steps: the model takes hardly longer over a few rows than over one
PATIENCE = 3.0  # seconds of practice before its progress is shown


@dataclass(frozen=True)
class Pilot:
    """A trained model, and the reward that it is to act for: the learned one, or the user's own."""

    config: Config
    infer: Inference
    policy: ActorCritic
    looseness: float
    memory: Logs
    default_planner: Planner
    reward: Reward | None

    def dynamics(self, estimates: Sequence[TaskEstimate]) -> TaskDynamics:
        z = self.infer.space.z(torch.stack([estimate.acted_on.task for estimate in estimates]))
        return TaskDynamics(self.infer.world, z, estimates, self.reward)

    def unpractised(self, estimate: TaskEstimate) -> Controller:
        """Its critic is no guide to the user's own reward."""
        controller = Controller.of(self.policy, self.infer.world.domain, estimate, undo_faults=True)
        return controller._replace(unguided=self.reward is not None)

    def needs_practice(self, estimate: TaskEstimate) -> bool:
        is_new = self.reward is not None or estimate.acted_on.novelty.out_of_depth
        return is_new and self.config.adapt.dyna_updates > 0

    @torch.no_grad()
    def controllers(
        self,
        estimates: Sequence[TaskEstimate],
        seeds: Sequence[int],
        earlier: Sequence[Controller | None] = (),
        tries_planning: bool = True,
        quiet: bool = False,
    ) -> list[Controller]:
        """After practice, in the tasks that call for it. It goes on from `earlier`, unless a new start is better."""
        chosen = [*map(self.unpractised, estimates)]
        if not (tasks := [task for task, estimate in enumerate(estimates) if self.needs_practice(estimate)]):
            return chosen
        practices, is_new_reward = [], self.reward is not None and not any(earlier)
        for task in tasks:
            practices.append(practice := self._practice(estimates[task], seeds[task]))
            given = [*filter(None, earlier[task : task + 1]), chosen[task]]
            chosen[task] = (given[0] if self.reward else practice.best_wiring(given))._replace(unguided=False)
        starts, progress = [chosen[task] for task in tasks], Progress(quiet=quiet, patience=PATIENCE)
        learned = improved(practices, starts, is_new_reward, progress)
        for task, practice, new in zip(tasks, practices, learned, strict=True):
            best = new if is_new_reward else practice.better(chosen[task], new)
            if tries_planning and practice.does_poorly(best):
                rivals = (self.planner(name, practice.dynamics, [best], seeds[task]) for name in ("mpc", None))
                best = best._replace(unguided=practice.outplans(*rivals))
            chosen[task] = best
        return chosen

    def _practice(self, estimate: TaskEstimate, seed: int) -> Practice:
        dynamics, cloning = self.dynamics([estimate]), self.config.policy.cloning_at(self.looseness)
        generator = torch_rng(seed, "practice", device=dynamics.device)
        return Practice(dynamics, self.infer.space, self.memory, self.config, cloning, generator)

    def agent(
        self, name: str, estimates: Sequence[TaskEstimate], controllers: Sequence[Controller], seed: int
    ) -> Agent:
        """One that does not observe. The default planner may hand some tasks to plain MPC."""
        return self.planner(None if name == self.default_planner else name, self.dynamics(estimates), controllers, seed)

    def planner(self, name: str | None, dynamics: TaskDynamics, controllers: Sequence[Controller], seed: int) -> Agent:
        """With no name: the default planner, but plain MPC in the tasks where that did better."""
        if name is None:
            mask = [controller.unguided for controller in controllers]
            usual = "guided" if self.reward and self.default_planner == "mpc" else self.default_planner
            agents = [self.planner(each, dynamics, controllers, seed) for each in (usual, "mpc")]
            return EitherAgent(agents[0], agents[1], mask) if 0 < sum(mask) < len(mask) else agents[mask[0]]
        bounds, seed = (dynamics.action_low, dynamics.action_high), seed_for(seed, name)
        if name == "mpc":
            return MPC(dynamics, *bounds, self.config.mpc, seed=seed)
        policy = WiredPolicy(controllers, self.infer.world.domain)
        if name == "policy":
            return policy
        search = MPC(dynamics, *bounds, self.config.guided, policy, self.config.policy.learner.discount, seed)
        widths = [self.noise(estimate) / self.config.guided.noise for estimate in dynamics.estimates]
        search.half_range = search.half_range * bounds[0].new_tensor(widths)[:, None, None]
        return search

    def noise(self, estimate: TaskEstimate) -> float:
        """An expert's gait is easily upset. A policy that has left its logs, or its tasks, gains from a wide search."""
        noise, is_new = self.config.guided.noise, self.reward is not None or estimate.acted_on.novelty.out_of_depth
        return noise + max(self.looseness, is_new) * max(0.0, WIDE_NOISE - noise)


class AdaptiveAgent(OnlineAgent):
    """It revises its estimate of the task as it observes, and forgets what came before a change. At each `reset` in a
    task that calls for it, the policy practises on all that is known by then."""

    def __init__(
        self, pilot: Pilot, planner: Planner | None, estimates: Sequence[TaskEstimate], seed: int, quiet: bool = False
    ) -> None:
        super().__init__(pilot.config, pilot.infer.world.domain, [estimate.context for estimate in estimates], seed)
        self.pilot, self.planner, self.estimates, self.quiet = pilot, planner, list(estimates), quiet
        self.watches = [Cusum() for _ in estimates]
        self._unjudged: list[tuple[Transitions, np.ndarray]] = []
        self.practised: list[Controller | None] = [None] * len(estimates)
        self._practise(seed)
        self._replan(seed)

    @property
    @torch_defaults()
    def dynamics(self) -> TaskDynamics:
        """Its present estimate."""
        return self.pilot.dynamics(self.estimates).for_user()

    @property
    @torch_defaults()
    def policy(self) -> ExportedPolicy:
        """Its present policy, with no planning, as a plain module from observations to actions."""
        if self.pilot.reward and not self.practised[0]:
            raise MetamodelError("this agent has not practised a policy for its reward; leave `planner` out")
        return ExportedPolicy(self._controllers()[0], self.domain)

    def record(self, step: Transitions, running: np.ndarray) -> None:
        if self.pilot.config.adapt.changes:
            self._unjudged.append((step, running.copy()))
        suspects = self._suspects() if len(self._unjudged) == JUDGED_TOGETHER else []
        super().record(step, running)
        for task in suspects:
            self._look_for_change(task)

    def _suspects(self) -> list[int]:
        """The tasks in which the latest steps raise a suspicion."""
        (steps, running), self._unjudged = zip(*self._unjudged, strict=True), []
        rows = Transitions(*(column.flatten(0, 1) for column in Transitions.stack(steps)))
        surprises = self._expected.surprise(rows).view(len(self.watches), -1).numpy(force=True)
        own = zip(self.watches, surprises, np.transpose(running), strict=True)
        return [task for task, (watch, each, real) in enumerate(own) if sum(map(watch.suspects, each[real]))]

    def revise(self, tasks: Sequence[int], episode_is_over: bool) -> None:
        for task in tasks:
            before = self.estimates[task]
            self.estimates[task] = self.pilot.infer(self.contexts[task].settled, before)
            if self.estimates[task].symmetry != before.symmetry:
                self._rewire(task)
        if episode_is_over:
            self._practise(seed_for(self.seed, self.seen))
        self._replan(seed_for(self.seed, self.seen))

    def _look_for_change(self, task: int) -> None:
        context, pilot = self.contexts[task].so_far(), self.pilot
        suspected = min(self.watches[task].rows, context.size)
        fresh = since_change(self.estimates[task], context, suspected, pilot.infer, lambda each: pilot.dynamics([each]))
        if fresh:
            self.changes.append(self.seen)
            self.estimates[task], self.watches[task] = fresh, Cusum()
            self.contexts[task] = GrowingContext(fresh.context)
            self._rewire(task)
            self._replan(seed_for(self.seed, self.seen))

    def _rewire(self, task: int) -> None:
        """What it practised was for another task. For the user's own reward, that is still the best that it has."""
        old, new = self.practised[task], self.pilot.unpractised(self.estimates[task])
        self.practised[task] = (
            old._replace(action_map=new.action_map, obs_map=new.obs_map) if old and self.pilot.reward else None
        )

    def _practise(self, seed: int) -> None:
        if self.planner != "mpc":
            seeds = [seed_for(seed, task) for task in range(len(self.estimates))]
            made = self.pilot.controllers(self.estimates, seeds, self.practised, self.planner is None, self.quiet)
            pairs = zip(made, self.estimates, strict=True)
            self.practised = [own if self.pilot.needs_practice(estimate) else None for own, estimate in pairs]

    def _controllers(self) -> list[Controller]:
        pairs = zip(self.practised, self.estimates, strict=True)
        return [own or self.pilot.unpractised(estimate) for own, estimate in pairs]

    def _replan(self, seed: int) -> None:
        self._expected = self.pilot.dynamics(self.estimates)
        self.inner = self.pilot.planner(self.planner, self._expected, self._controllers(), seed)
