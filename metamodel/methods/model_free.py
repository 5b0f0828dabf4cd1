"""A trained policy with no model: what `metamodel.load` returns for a model-free run."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..adapt.context import checked_context, no_context
from ..checkpoint import config_facts, model_fields
from ..config import Config, Planner, check_planners
from ..config_files import overlay
from ..data.logs import Transitions
from ..errors import MetamodelError
from ..meta_model import MODEL_FILE, MetaModel
from ..model.domain import Domain
from ..model.world import Encoder
from ..planners.checks import torch_defaults, whole_number
from ..storage import Tensors, blaming_contents, read_tensors, section, write_tensors
from .backbone import Backbone, Task
from .online import OwnContextAgent, rewarded
from .registry import find_backbone


@dataclass(eq=False, repr=False)
class ModelFree:
    config: Config
    backbone: Backbone
    default_planner: Planner = "policy"

    @torch_defaults()
    def condition(
        self,
        obs: ArrayLike | Tensor | None = None,
        action: ArrayLike | Tensor | None = None,
        reward: ArrayLike | Tensor | None = None,
        next_obs: ArrayLike | Tensor | None = None,
        terminated: ArrayLike | Tensor | None = None,
    ) -> Task:
        context = rewarded(checked_context(self.backbone.domain, obs, action, reward, next_obs, terminated))
        return Task(context, self.backbone.task_vectors([context]))

    @torch_defaults()
    def agent(
        self, dynamics: Task | None = None, planner: Planner | None = None, seed: int = 0, reward: None = None
    ) -> OwnContextAgent:
        """In the task that `condition` returned. With none, the agent gathers its own context."""
        if reward is not None:
            raise MetamodelError("this run is model-free, so it cannot plan for another reward")
        seed = whole_number("seed", seed, -(2**63))
        check_planners(self.config, ["policy" if planner is None else planner])
        if dynamics is None:
            return self.online_agent(1, seed)
        if not isinstance(dynamics, Task) or dynamics.context.obs.shape[1] != self.backbone.domain.obs_size:
            raise MetamodelError("pass what this model's `condition` returned")
        return OwnContextAgent(self.backbone, [dynamics.context], seed)

    def online_agent(self, tasks: int, seed: int) -> OwnContextAgent:
        return OwnContextAgent(self.backbone, [no_context(self.backbone.domain)] * tasks, seed)

    def encode(self, context: Transitions) -> Tensor:
        return self.backbone.encode(context)

    def save(self, path: Path) -> None:
        write_tensors(path, "a model", self.backbone.state_dict(), {"config": config_facts(self.config)})

    @staticmethod
    def from_stored(tensors: Tensors, metadata: Mapping[str, Any], device: torch.device | str) -> "ModelFree":
        config, domain = overlay(Config(), metadata["config"]), Domain.shaped_like(section("domain", tensors))
        stored, unused = section("encoder", tensors), torch.Generator()
        encoder = Encoder(domain, config.model, unused, "attention.flat" in stored) if stored else None
        backbone = find_backbone(config)(config, domain, encoder, unused)
        backbone.load_state_dict(tensors)
        return ModelFree(config, backbone.requires_grad_(False).to(device))


Trained = MetaModel | ModelFree


def load_trained(path: Path, device: torch.device | str = "cpu") -> Trained:
    file = path if path.is_file() else path / MODEL_FILE
    if not file.exists():
        cause = "its training has not finished" if (path / "config.toml").exists() else "it is not a run folder"
        raise MetamodelError(f"there is no model in {path}: {cause}")
    tensors, metadata = read_tensors(file, "a model")
    with blaming_contents(file):
        if metadata["config"]["model_free"]:
            return ModelFree.from_stored(tensors, metadata, device)
        return MetaModel(**model_fields(tensors, metadata, device))
