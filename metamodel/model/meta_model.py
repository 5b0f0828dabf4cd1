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

from ..config import Config, Planner
from ..config_files import check_planners, overlay, upgraded
from ..data.logs import Logs, Transitions
from ..errors import MetamodelError
from ..planners.actor_critic import ActorCritic
from ..planners.agent import Agent, Policy
from ..planners.mpc import MPC
from ..seeds import seed_for, torch_rng
from ..storage import Tensors, nested, section, write_tensors
from .adaptation import adapt
from .belief import Belief, Familiar, Novelty
from .conditioned import TaskDynamics
from .domain import Domain
from .experience import Experience, new_policy
from .few_shot import FewShotAgent
from .frames import MirroredPolicy
from .gathering import optional_context
from .inference import infer
from .task_space import TaskSpace
from .world import Structure, WorldModel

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
    familiar: Familiar
    default_planner: Planner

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
        dynamics = self.dynamics([self.believe(context)])
        if dynamics.novelty.out_of_depth:
            message = f"this task is unlike the training tasks (novelty {dynamics.novelty.score:.1f}, familiar up to 1)"
            warnings.warn(message, OutOfDepthWarning, stacklevel=2)
        return dynamics

    def agent(self, dynamics: TaskDynamics | None = None, planner: Planner | None = None, seed: int = 0) -> Agent:
        """The default planner, or the named one. In a task that is out of its depth, the policy first practises
        inside the model, which takes seconds. With no `dynamics`, the agent gathers its own context."""
        planner = planner or self.default_planner
        check_planners(self.config, [planner])
        if dynamics is None:
            return self.gatherer(planner, 1, seed)
        if not isinstance(dynamics, TaskDynamics) or dynamics.world is not self.world:
            raise MetamodelError("pass the dynamics that this model's `condition` returned")
        nets = [self.policy if planner == "mpc" else self.policy_for(belief, seed) for belief in dynamics.beliefs]
        return self.planner(planner, dynamics, nets, seed)

    def gatherer(self, planner: Planner, tasks: int, seed: int) -> FewShotAgent:
        return FewShotAgent(self, planner, tasks, seed)

    def encode(self, context: Transitions) -> Tensor:
        return self.world.encode(context)

    def believe(self, context: Transitions, frame: int = 0) -> Belief:
        if not context.size:
            return Belief(torch.zeros_like(self.space.anchors[0]), False, Novelty(0, 0, 0), None)
        return infer(self.world, self.space, context, self.config.adapt, self.familiar, frame)

    def dynamics(self, beliefs: Sequence[Belief]) -> TaskDynamics:
        return TaskDynamics(self.world, self.space.z(_tasks(beliefs)), beliefs)

    def policy_for(self, belief: Belief, seed: int, start: ActorCritic | None = None) -> ActorCritic:
        """The policy after Dyna in the believed task. A familiar task needs none, unless going on from `start`."""
        if not (self.config.adapt.dyna_updates and (belief.acted_on.novelty.out_of_depth or start)):
            return self.policy
        generator = torch_rng(seed, "adapt", device=self.device)
        return adapt(start or self.policy, self._experience, belief.acted_on, self.config, generator)

    def planner(self, name: Planner, dynamics: TaskDynamics, nets: Sequence[ActorCritic], seed: int) -> Agent:
        tasks = _tasks(dynamics.beliefs)
        policy = MirroredPolicy(nets, tasks, dynamics.frames) if dynamics.frames else Policy(nets, tasks)
        bounds, seed = (dynamics.action_low, dynamics.action_high), seed_for(seed, name)
        if name == "mpc":
            return MPC(dynamics, *bounds, self.config.mpc, seed=seed)
        if name == "guided":
            return MPC(dynamics, *bounds, self.config.guided, policy, self.config.policy.learner.discount, seed)
        return policy

    @property
    def device(self) -> torch.device:
        return self.space.centre.device

    @cached_property
    def _experience(self) -> Experience:
        return Experience(self.world, self.space, self.memory, best_share=0.5)

    def save(self, path: Path) -> None:
        facts = {
            "config": asdict(self.config),
            "structure": self.world.structure,
            "familiar": self.familiar,
            "default_planner": self.default_planner,
        }
        parts = nn.ModuleDict({"world": self.world, "space": self.space, "policy": self.policy})
        write_tensors(path, "a model", parts.state_dict() | nested("memory", self.memory.tensors()), facts)

    @staticmethod
    def from_stored(tensors: Tensors, facts: Mapping[str, Any], device: torch.device | str) -> "MetaModel":
        config, unused = overlay(Config(), upgraded(facts["config"])), torch.Generator()
        domain, (tasks, size) = Domain.shaped_like(section("world.domain", tensors)), tensors["space.anchors"].shape
        attends = "world.encoder.attention.flat" in tensors
        world = WorldModel(domain, Structure(*facts["structure"]), config.model, unused, attends)
        space = TaskSpace(config.model.z_size, size, tasks)
        policy = new_policy(domain, size, config.policy.learner.width, unused)
        for name, part in (("world", world), ("space", space), ("policy", policy)):
            part.load_state_dict(section(name, tensors))
            part.requires_grad_(False).to(device)
        memory = Logs.from_tensors(section("memory", tensors)).to(device)
        return MetaModel(config, world, space, policy, memory, Familiar(*facts["familiar"]), facts["default_planner"])


def _tasks(beliefs: Sequence[Belief]) -> Tensor:
    return torch.stack([belief.acted_on.task for belief in beliefs])
