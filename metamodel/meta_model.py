"""A trained meta-model with its policy: what `metamodel.load` returns."""

import os
import warnings
from copy import deepcopy
from dataclasses import replace

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .adapt.agent import AdaptiveAgent
from .adapt.context import checked_context, no_context
from .adapt.objective import Ranges, check_commands_known, objective_of
from .adapt.trained import TrainedModel
from .adapters.guided import GuidedDynamics
from .checkpoint import model_tensors
from .config import Planner, check_planners
from .data.logs import Transitions
from .errors import MetamodelError
from .model.dynamics import TaskDynamics
from .model.reward import Reward
from .model.task import TaskEstimate
from .planners.checks import torch_defaults, whole_number
from .storage import checked_path, write_tensors

MODEL_FILE = "model.safetensors"


class MetaModel(TrainedModel):
    @torch_defaults()
    def condition(
        self,
        obs: ArrayLike | Tensor | None = None,
        action: ArrayLike | Tensor | None = None,
        reward: ArrayLike | Tensor | None = None,
        next_obs: ArrayLike | Tensor | None = None,
        terminated: ArrayLike | Tensor | None = None,
        exogenous: ArrayLike | Tensor | None = None,
    ) -> TaskDynamics:
        """The dynamics of the task that these transitions [T, dim] came from. Warns if it is unlike training.

        `reward` may be left out, unless nothing else tells the tasks apart. With no transitions, the dynamics are
        those of the average training task.
        """
        context = checked_context(self.world.domain, obs, action, reward, next_obs, terminated, exogenous=exogenous)
        structure = self.world.structure
        if reward is None and context.size and structure.dynamics == "shared" and structure.reward != "shared":
            raise MetamodelError("these tasks differ only in their rewards, and the context has none: pass reward=")
        estimate = self.infer(context)
        if estimate.novelty.out_of_depth:
            warnings.warn(estimate.warning(), stacklevel=3)
        return self.dynamics([estimate]).for_user(context)

    @torch_defaults()
    def agent(
        self,
        dynamics: TaskDynamics | None = None,
        planner: Planner | None = None,
        seed: int = 0,
        reward: Reward | None = None,
        limits: Ranges | None = None,
    ) -> AdaptiveAgent:
        """With the default planner, or the named one. With no `dynamics`, the agent gathers its own context.

        `reward(obs, action, next_obs)` takes the place of the learned one; it is also passed `goal`, `last_action` and
        `exogenous`, if it names them. `limits` has (low, high) for observations and actions, by name or by index.
        The agent first has a round of `learn` if it needs a new policy, or if the task is unlike training.
        """
        seed = whole_number("seed", seed, -(2**63))
        check_planners(self.config, [] if planner is None else [planner])
        objective = objective_of(self, reward, limits)
        model, estimate, context = self._starting_point(dynamics)
        check_commands_known(self, context)
        return AdaptiveAgent(model, estimate, context, planner, seed, objective).prepared()

    def guided(self, dynamics: TaskDynamics, seed: int = 0, reward: Reward | None = None) -> GuidedDynamics:
        """The task as a model for other planners, in which actions are offsets from the policy's and rewards carry
        its critic. It learns first, where `agent` would."""
        agent = self.agent(dynamics, "policy", seed, reward)
        if agent.objective.has_goal:
            raise MetamodelError("other planners have no way to pass a goal, so give a reward that holds its own")
        return GuidedDynamics(
            agent.dynamics, agent.wired_policy, self.config.imagination.discount, self.config.guided.noise
        )

    def encode(self, context: Transitions) -> Tensor:
        return self.world.encode(context)

    def save(self, path: str | os.PathLike) -> None:
        write_tensors(checked_path("path", path), "a model", *model_tensors(self))

    def _starting_point(self, dynamics: TaskDynamics | None) -> tuple[TrainedModel, TaskEstimate, Transitions]:
        if dynamics is None:
            return self, self.estimator.average_task, no_context(self.world.domain)

        def shares(part: str) -> bool:  # it has a copy of the weights, perhaps of another type
            ours, theirs = (world.get_parameter(f"{part}.net.flat") for world in (self.world, dynamics.world))
            return torch.equal(ours.to(theirs), theirs)

        if not (isinstance(dynamics, TaskDynamics) and dynamics.context and shares("encoder")):
            raise MetamodelError("pass the dynamics that this model's `condition` returned")
        # Another agent's dynamics may have been fine-tuned.
        model = self if shares("dynamics") else replace(self, world=deepcopy(dynamics.world).to(self.space.centre))
        return model, dynamics.estimates[0], dynamics.context
