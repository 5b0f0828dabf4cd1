"""All that training leaves, and what is made of it for a task: its dynamics, its policy and its planners."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from ..config import Config, Planner
from ..data.logs import Logs, Transitions
from ..model.dynamics import TaskDynamics
from ..model.linear import LinearModel
from ..model.reward import Objective, OwnReward
from ..model.task import TaskEstimate, TaskSpace, Thresholds, wired
from ..model.world import WorldModel
from ..planners.actor_critic import ActorCritic
from ..planners.gradient import GradientMPC
from ..planners.mpc import MPC
from ..planners.policy import Agent, Policy
from .choice import RADII
from .estimator import Estimator, spread_through

SAMPLE, FEW = 4000, 32  # logged rows, where a few stand for all
# Members that differ by less than these shares, of a usual change or of the noise, agree for all purposes.
EXACT, NOISE_SHARE = 0.01, 1 / 3


@dataclass(eq=False, repr=False)
class TrainedModel:
    config: Config
    world: WorldModel
    space: TaskSpace
    policy: ActorCritic
    """It has learned in the model, over imagined tasks."""
    clone: ActorCritic
    """Of the logs' best episodes."""
    memory: Logs
    """Some logged episodes, to rehearse and to start rollouts from."""
    radius: float
    """Of trust: how many times the usual disagreement is tolerated."""
    thresholds: Thresholds = Thresholds()  # noqa: RUF009 - a tuple
    default_planner: Planner = "policy"
    clone_leads: bool = False
    """The clone earned more than the policy in the validation tasks."""
    obs_names: tuple[str, ...] = ()
    time_step: float = 0.0
    """Of its logs, or 0 if that is not known."""
    usual: float = 0.0
    """How much the members disagree on the logs. It is measured if it is not given."""

    def __post_init__(self) -> None:
        self.usual = self.usual or usual_disagreement(self.world, self.space, self.memory)

    @cached_property
    def linear(self) -> LinearModel:
        return LinearModel.of(self.world.domain, self.memory)

    @property
    def estimator(self) -> Estimator:
        return Estimator(
            self.world, self.space, self.linear, self.radius * self.usual, self.config.adapt, self.thresholds
        )

    @property
    def device(self) -> torch.device:
        return self.space.centre.device

    def infer(self, context: Transitions) -> TaskEstimate:
        return self.estimator.infer(context)

    def dynamics(
        self, estimates: Sequence[TaskEstimate], reward: OwnReward | None = None, is_sure: bool = False
    ) -> TaskDynamics:
        """Unless it `is_sure`, each member has its own guess of each task. With no context those differ as the training
        tasks do, and they draw together as its rows come in."""
        z = self.space.z(torch.stack([estimate.task for estimate in estimates]))
        if is_sure:
            return TaskDynamics(self.world, z, estimates, reward, self.radius * self.usual)
        doubt = z.new_tensor([[(1 + each.rows) ** -0.5] for each in estimates])
        doubt = self.config.adapt.doubt * doubt * self.space.directions(self.world.members)
        # A search seeks out the model's errors far harder than a policy that learns, so it has the narrowest radius.
        # But doubt about the task touches all plans alike, and must not forbid them all.
        rows = self.memory.data.rows(spread_through(self.memory.data.size, FEW))
        ensemble = self.world.at(z, guesses=z + doubt)
        here = ensemble.step(rows.obs[None, None], rows.action[None, None]).change.disagreement.median().item()
        tolerated = max(RADII[0] * self.usual, here / 2)
        return TaskDynamics(self.world, z, estimates, reward, tolerated, doubt, self.memory.data)

    def offline_policy(self, estimate: TaskEstimate) -> ActorCritic:
        """Returns in the validation tasks speak for familiar tasks alone."""
        return self.clone if self.clone_leads and estimate.is_familiar else self.policy

    def wired(self, estimates: Sequence[TaskEstimate], net: ActorCritic) -> Policy:
        return wired(net, self.world, self.space, estimates)

    def planner(
        self, name: Planner, dynamics: TaskDynamics, policy: Policy, seed: int, objective: Objective | None = None
    ) -> Agent:
        """For the tasks of `dynamics`, side by side."""
        if name == "policy":
            return policy
        config, (_, limits, bounds, _) = self.config, objective or Objective()
        low, high = bounds or (dynamics.action_low, dynamics.action_high)
        if name == "guided":
            return MPC(dynamics, low, high, config.guided, policy, config.imagination.discount, seed, limits)
        least_horizon = 2 * dynamics.layout.history  # a plan must see past the dead time
        if name == "mpc":
            settings = replace(config.mpc, horizon=max(config.mpc.horizon, least_horizon))
            return MPC(dynamics, low, high, settings, seed=seed, limits=limits)
        smooth = replace(config.gradient, horizon=max(config.gradient.horizon, least_horizon))
        return GradientMPC(dynamics, low, high, smooth, limits)


@torch.no_grad()
def usual_disagreement(world: WorldModel, space: TaskSpace, logs: Logs) -> float:
    """The members' median on logged rows, each in its own task."""
    numbers = spread_through(logs.data.size, SAMPLE).to(logs.offsets.device)
    z, rows = space.z(space.anchors[logs.task_of(numbers)]), logs.data.rows(numbers[:, None])
    change = world.at(z).step(rows.obs[None], rows.action[None]).change
    noise = change.log_variance.exp().mean((0, -1)).sqrt()
    return max(change.disagreement.median().item(), EXACT, NOISE_SHARE * noise.median().item())
