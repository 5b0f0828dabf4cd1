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

from .adapt.dynamics import MirroredPolicy, TaskDynamics
from .adapt.inference import OODThresholds, TaskEstimate, infer
from .adapt.online import OnlineAgent, no_context, optional_context
from .adapt.practice import Experience, practise
from .config import Config, Planner
from .config_files import check_planners, overlay, upgraded
from .data.logs import Logs, Transitions
from .errors import MetamodelError
from .model.domain import Domain
from .model.task_space import TaskSpace
from .model.world import Structure, WorldModel
from .planners.checks import torch_defaults, whole_number
from .planners.mpc import MPC
from .planners.policy import ActorCritic, Agent, Policy
from .seeds import seed_for, torch_rng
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

    @torch_defaults()
    def condition(
        self,
        obs: ArrayLike | Tensor | None = None,
        action: ArrayLike | Tensor | None = None,
        reward: ArrayLike | Tensor | None = None,
        next_obs: ArrayLike | Tensor | None = None,
        terminated: ArrayLike | Tensor | None = None,
    ) -> TaskDynamics:
        """The dynamics of the task that these transitions [T, dim] came from. Warns if it is out of its depth.

        With no transitions, those of the average training task.
        """
        context = optional_context(self.world.domain, obs, action, reward, next_obs, terminated)
        dynamics = self.dynamics([self.infer(context)])
        if dynamics.novelty.out_of_depth:
            message = f"this task is unlike the training tasks (novelty {dynamics.novelty.score:.1f}, familiar up to 1)"
            warnings.warn(message, OutOfDepthWarning, stacklevel=3)
        return dynamics.for_user()

    @torch_defaults()
    def agent(self, dynamics: TaskDynamics | None = None, planner: Planner | None = None, seed: int = 0) -> Agent:
        """The default planner, or the named one. In a task that is out of its depth, the policy first practises
        inside the model, which takes seconds. With no `dynamics`, the agent gathers its own context."""
        planner, seed = self.default_planner if planner is None else planner, whole_number("seed", seed, -(2**63))
        check_planners(self.config, [planner])
        if dynamics is None:
            return self.online_agent(planner, 1, seed)
        if not isinstance(dynamics, TaskDynamics) or not self._is_own(dynamics):
            raise MetamodelError("pass the dynamics that this model's `condition` returned")
        nets = [self.policy if planner == "mpc" else self.policy_for(estimate, seed) for estimate in dynamics.estimates]
        return self.planner(planner, self.dynamics(dynamics.estimates), nets, seed)

    def _is_own(self, dynamics: TaskDynamics) -> bool:
        """It has a copy of the weights, perhaps of another type."""
        ours, theirs = self.world.dynamics.net.flat, dynamics.world.dynamics.net.flat
        return torch.equal(ours.to(theirs), theirs)

    def online_agent(self, planner: Planner, tasks: int, seed: int) -> "FewShotAgent":
        return FewShotAgent(self, planner, tasks, seed)

    def encode(self, context: Transitions) -> Tensor:
        return self.world.encode(context)

    def infer(self, context: Transitions, symmetry: int = 0) -> TaskEstimate:
        return infer(self.world, self.space, context, self.config.adapt, self.thresholds, symmetry)

    def dynamics(self, estimates: Sequence[TaskEstimate]) -> TaskDynamics:
        return TaskDynamics(self.world, self.space.z(_tasks(estimates)), estimates)

    def policy_for(self, estimate: TaskEstimate, seed: int, start: ActorCritic | None = None) -> ActorCritic:
        """The policy after Dyna in the estimated task. A familiar task needs none, unless going on from `start`."""
        if not (self.config.adapt.dyna_updates and (estimate.acted_on.novelty.out_of_depth or start)):
            return self.policy
        generator = torch_rng(seed, "adapt", device=self.device)
        return practise(start or self.policy, self._experience, estimate.acted_on, self.config, generator)

    def planner(self, name: Planner, dynamics: TaskDynamics, nets: Sequence[ActorCritic], seed: int) -> Agent:
        tasks = _tasks(dynamics.estimates)
        policy = MirroredPolicy(nets, tasks, dynamics.mirror) if dynamics.mirror else Policy(nets, tasks)
        bounds, seed = (dynamics.action_low, dynamics.action_high), seed_for(seed, name)
        if name == "mpc":
            return MPC(dynamics, *bounds, self.config.mpc, seed=seed)
        if name == "guided":
            return MPC(dynamics, *bounds, self.config.guided, policy, self.config.policy.learner.discount, seed)
        return self.world.domain.limit(policy)

    @property
    def device(self) -> torch.device:
        return self.space.centre.device

    @cached_property
    def _experience(self) -> Experience:
        return Experience(self.world, self.space, self.memory, best_share=0.5)

    def save(self, path: Path) -> None:
        metadata = {
            "config": asdict(self.config),
            "structure": self.world.structure,
            "familiar": self.thresholds,
            "default_planner": self.default_planner,
        }
        parts = nn.ModuleDict({"world": self.world, "space": self.space, "policy": self.policy})
        write_tensors(path, "a model", parts.state_dict() | nested("memory", self.memory.tensors()), metadata)

    @staticmethod
    def from_stored(tensors: Tensors, metadata: Mapping[str, Any], device: torch.device | str) -> "MetaModel":
        config, unused = overlay(Config(), upgraded(metadata["config"])), torch.Generator()
        domain, (tasks, size) = Domain.shaped_like(section("world.domain", tensors)), tensors["space.anchors"].shape
        attends = "world.encoder.attention.flat" in tensors
        world = WorldModel(domain, Structure(*metadata["structure"]), config.model, unused, attends)
        space = TaskSpace(config.model.z_size, size, tasks)
        policy = domain.new_policy(size, config.policy.learner.width, unused)
        for name, part in (("world", world), ("space", space), ("policy", policy)):
            part.load_state_dict(section(name, tensors))
            part.requires_grad_(False).to(device)
        memory = Logs.from_tensors(section("memory", tensors)).to(device)
        return MetaModel(
            config, world, space, policy, memory, OODThresholds(*metadata["familiar"]), metadata["default_planner"]
        )


class FewShotAgent(OnlineAgent):
    """It revises its estimate of the task as it acts. At each `reset`, the policy practises on the episodes so far."""

    def __init__(self, model: MetaModel, planner: Planner, tasks: int, seed: int) -> None:
        super().__init__(model.config, model.world.domain, tasks, seed)
        self.model, self.planner = model, planner
        self.estimates, self.nets = [model.infer(no_context(self.domain))] * tasks, [model.policy] * tasks
        self._replan()

    @property
    @torch_defaults()
    def dynamics(self) -> TaskDynamics:
        return self.model.dynamics(self.estimates).for_user()

    def revise(self, contexts: list[Transitions], episode_is_over: bool) -> None:
        for task, (context, before) in enumerate(zip(contexts, self.estimates, strict=True)):
            estimate = self.estimates[task] = self.model.infer(context, before.symmetry)
            if estimate.symmetry != before.symmetry:  # what it practised was another mirror image
                self.nets[task] = self.model.policy
            if episode_is_over and self.planner != "mpc":
                self.nets[task] = self.model.policy_for(estimate, seed_for(self.seed, self.seen, task), self.nets[task])
        self._replan()

    def _replan(self) -> None:
        dynamics = self.model.dynamics(self.estimates)
        self.inner = self.model.planner(self.planner, dynamics, self.nets, seed_for(self.seed, self.seen))


def _tasks(estimates: Sequence[TaskEstimate]) -> Tensor:
    return torch.stack([estimate.acted_on.task for estimate in estimates])
