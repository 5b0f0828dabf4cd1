"""A trained meta-model with its policy: what `metamodel.load` returns."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from .adapt.agent import AdaptiveAgent, Pilot
from .adapt.controller import WiredPolicy
from .adapt.dynamics import Reward, TaskDynamics, checked_reward
from .adapt.guided import GuidedDynamics
from .adapt.inference import Inference, OODThresholds, TaskEstimate
from .adapt.online import no_context, optional_context
from .config import Config, Planner
from .config_files import check_planners, overlay
from .data.logs import Logs, Transitions
from .errors import MetamodelError
from .model.correction import CorrectionPrior
from .model.domain import Domain
from .model.task_space import TaskSpace
from .model.world import Structure, WorldModel
from .planners.actor_critic import ActorCritic
from .planners.checks import torch_defaults, whole_number
from .storage import Tensors, nested, section, write_tensors

MODEL_FILE = "model.safetensors"


class OutOfDepthWarning(UserWarning):
    """The context is unlike the tasks that the model was validated on."""


@dataclass(eq=False, repr=False)
class MetaModel:
    config: Config
    world: WorldModel
    space: TaskSpace
    policy: ActorCritic
    memory: Logs
    """Some logged episodes, for Dyna at test time."""
    thresholds: OODThresholds
    default_planner: Planner
    looseness: float = 0.0
    """The policy's rung, from 0 for cloning to 1."""
    trained_prior: CorrectionPrior | None = None

    @torch_defaults()
    def condition(
        self,
        obs: ArrayLike | Tensor | None = None,
        action: ArrayLike | Tensor | None = None,
        reward: ArrayLike | Tensor | None = None,
        next_obs: ArrayLike | Tensor | None = None,
        terminated: ArrayLike | Tensor | None = None,
    ) -> TaskDynamics:
        """The dynamics of the task that these transitions [T, dim] came from. Warns if it is unlike training.

        `reward` may be left out. With no transitions, the dynamics are those of the average training task.
        """
        context = optional_context(self.world.domain, obs, action, reward, next_obs, terminated)
        if reward is None and context.size and self.world.structure.dynamics == "shared" != self.world.structure.reward:
            warnings.warn("these tasks differ in their rewards, and the context has none", OutOfDepthWarning, 3)
        dynamics = self.dynamics([self.infer(context)])
        if dynamics.novelty.out_of_depth:
            verdict = "explains the context" if dynamics.explains_context else "still does not explain the context"
            message = f"this task is unlike the training tasks (novelty {dynamics.novelty.score:.1f}, familiar up to 1)"
            warnings.warn(f"{message}; the corrected model {verdict}", OutOfDepthWarning, stacklevel=3)
        return dynamics.for_user()

    @torch_defaults()
    def agent(
        self,
        dynamics: TaskDynamics | None = None,
        planner: Planner | None = None,
        seed: int = 0,
        reward: Reward | None = None,
    ) -> AdaptiveAgent:
        """The default planner, or the named one. With no `dynamics`, the agent gathers its own context.

        `reward(obs, action, next_obs)` takes the place of the learned one. For that, or in a task unlike training, the
        policy first practises inside the model, which takes seconds.
        """
        seed = whole_number("seed", seed, -(2**63))
        check_planners(self.config, [] if planner is None else [planner])
        return AdaptiveAgent(self._pilot(reward), planner, [self._estimate_in(dynamics)], seed)

    @torch_defaults()
    def guided(self, dynamics: TaskDynamics, seed: int = 0, reward: Reward | None = None) -> GuidedDynamics:
        """The task as a model for other planners, in which actions are offsets from the policy's and rewards carry
        its critic. The policy practises first, where `agent`'s would."""
        pilot, estimate = self._pilot(reward), self._estimate_in(dynamics)
        controllers = pilot.controllers([estimate], [whole_number("seed", seed, -(2**63))], tries_planning=False)
        policy, discount = WiredPolicy(controllers, self.world.domain), self.config.policy.learner.discount
        return GuidedDynamics(pilot.dynamics([estimate]).for_user(), policy, discount, pilot.noise(estimate))

    def _pilot(self, reward: Reward | None) -> Pilot:
        if reward is None and not self.world.domain.has_rewards:
            raise MetamodelError(
                "this model's logs had no rewards, so say what to aim for: reward=lambda obs, action, next_obs: ..."
            )
        return self.pilot(None if reward is None else checked_reward(reward, self.memory.data))

    def _estimate_in(self, dynamics: TaskDynamics | None) -> TaskEstimate:
        if dynamics is None:
            return self.infer(no_context(self.world.domain))
        ours = self.world.dynamics.net.flat  # it has a copy of the weights, perhaps of another type
        theirs = dynamics.world.dynamics.net.flat if isinstance(dynamics, TaskDynamics) else ours[:0]
        if not torch.equal(ours.to(theirs), theirs):
            raise MetamodelError("pass the dynamics that this model's `condition` returned")
        return dynamics.estimates[0]

    def pilot(self, reward: Reward | None = None) -> Pilot:
        parts = self.policy, self.looseness, self.memory, self.default_planner
        return Pilot(self.config, self._inference, *parts, reward)

    def online_agent(self, tasks: int, seed: int) -> AdaptiveAgent:
        return AdaptiveAgent(self.pilot(), None, [self._estimate_in(None)] * tasks, seed, quiet=True)

    def encode(self, context: Transitions) -> Tensor:
        return self.world.encode(context)

    def infer(self, context: Transitions) -> TaskEstimate:
        return self._inference(context)

    def dynamics(self, estimates: Sequence[TaskEstimate]) -> TaskDynamics:
        return self.pilot().dynamics(estimates)

    @property
    def device(self) -> torch.device:
        return self.space.centre.device

    @property
    def _inference(self) -> Inference:
        prior = self.trained_prior or self._untrained_prior
        return Inference(self.world, self.space, prior, self.config.adapt, self.thresholds)

    @cached_property
    def _untrained_prior(self) -> CorrectionPrior:
        """For a model of format version 1."""
        return CorrectionPrior.untrained(self.world, self.memory.data)

    def save(self, path: Path) -> None:
        metadata = {
            "config": asdict(self.config),
            "structure": self.world.structure,
            "thresholds": self.thresholds,
            "default_planner": self.default_planner,
            "looseness": self.looseness,
        }
        parts = nn.ModuleDict({"world": self.world, "space": self.space, "policy": self.policy})
        parts["prior"] = self._inference.prior
        write_tensors(path, "a model", parts.state_dict() | nested("memory", self.memory.tensors()), metadata)

    @staticmethod
    def from_stored(tensors: Tensors, metadata: Mapping[str, Any], device: torch.device | str) -> "MetaModel":
        config, unused = overlay(Config(), metadata["config"]), torch.Generator()
        domain, (tasks, size) = Domain.shaped_like(section("world.domain", tensors)), tensors["space.anchors"].shape
        attends = "world.encoder.attention.flat" in tensors
        world = WorldModel(domain, Structure(*metadata["structure"]), config.model, unused, attends)
        space = TaskSpace(config.model.z_size, size, tasks)
        policy = domain.new_policy(size, config.policy.learner.width, unused)
        for name, part in (("world", world), ("space", space), ("policy", policy)):
            part.load_state_dict(section(name, tensors))
            part.requires_grad_(False).to(device)
        memory = Logs.from_tensors(section("memory", tensors)).to(device)
        prior = CorrectionPrior(**stored).to(device) if (stored := section("prior", tensors)) else None
        chosen = OODThresholds(*metadata["thresholds"]), metadata["default_planner"], metadata["looseness"]
        return MetaModel(config, world, space, policy, memory, *chosen, prior)
