"""What an agent knows of its task. It is never changed, only replaced."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..data.logs import Transitions
from ..model.estimate import TaskEstimate
from ..model.objective import OwnReward
from ..planners.actor_critic import ActorCritic
from ..seeds import torch_rng
from .imagination import ground_of, is_clear, promise
from .trained import TrainedModel
from .work import STEP_ROWS, Work

COMPARED_STEPS = 30


class Controller(NamedTuple):
    net: ActorCritic
    boldness: float = 1.0


class Episode(NamedTuple):
    """As it was played."""

    controller: Controller
    rewards: Tensor  # [steps]
    terminated: bool
    cut_short: bool
    """It ended, or left the support, before it could teach anything."""


class Taught(NamedTuple):
    """The user's reward, as it was when a policy learned for it."""

    sample: Tensor
    goal: Tensor | None = None  # that the sample was taken under

    def is_still(self, reward: OwnReward) -> bool:
        if reward.has_goal and self.goal is None:
            return False
        return torch.allclose(reward.sample(self.goal), self.sample, rtol=1e-4, atol=0)


class Knowledge(NamedTuple):
    model: TrainedModel
    """With the ensemble as it has been fine-tuned, and the policies as they were trained offline."""
    estimate: TaskEstimate
    controller: Controller
    """It plays the next episode."""
    candidate: ActorCritic
    """The learner's latest, which need not be the one that plays."""
    best: Episode | None = None
    rounds: int = 0
    promised: float | None = None
    """The return that the model expects of the next episode."""
    taught: Taught | None = None

    @staticmethod
    def of(model: TrainedModel, estimate: TaskEstimate) -> "Knowledge":
        return Knowledge(model, estimate, Controller(net := model.offline_policy(estimate)), net)

    def has_policy_for(self, reward: OwnReward | None) -> bool:
        return reward is None or bool(self.taught and self.taught.is_still(reward))

    def revised(self, estimate: TaskEstimate) -> "Knowledge":
        """Until it has learned, it plays the offline policy that suits the estimate."""
        return self._replace(estimate=estimate) if self.rounds else Knowledge.of(self.model, estimate)

    def after_change(
        self, estimate: TaskEstimate, rows: Transitions, reward: OwnReward | None, seed: int
    ) -> Work["Knowledge"]:
        """Returns from before no longer count. A policy that was learned for the old task gives way to the offline
        one, which knows every task a little, if that clearly earns more in the new task."""
        model, controller, offline = self.model, self.controller, self.model.offline_policy(estimate)
        if model.is_offline(controller.net):
            controller = controller._replace(net=offline)
        elif reward is None:
            dynamics, returns = model.dynamics([estimate]), []
            ground = ground_of(dynamics, model.memory, rows, torch_rng(seed, device=model.device))
            yield STEP_ROWS
            for net in (controller.net, offline):
                policy = model.wired([estimate], net, controller.boldness)
                returns.append((yield from promise(policy, dynamics, ground, rows.obs, COMPARED_STEPS, seed)))
            controller = controller._replace(net=offline) if is_clear(returns[1] - returns[0]) else controller
        return Knowledge(model, estimate, controller, controller.net, rounds=self.rounds, taught=self.taught)
