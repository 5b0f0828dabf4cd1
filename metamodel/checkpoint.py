"""A trained model, and what an agent has added to it, as tensors and JSON."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import PureWindowsPath  # which splits at both kinds of slash
from typing import Any

import torch
from torch import Tensor, nn

from .config import Config
from .config_files import overlay
from .data.logs import Logs
from .model.domain import Domain
from .model.task import TaskSpace, Thresholds
from .model.world import Structure, WorldModel
from .storage import Tensors, nested, section

CHOSEN = ("radius", "thresholds", "default_planner", "clone_leads", "obs_names", "time_step")


def config_facts(config: Config) -> dict[str, Any]:
    """Saved files are passed around, so they name the user's data and earlier run without the folders above them."""
    return asdict(config) | {name: PureWindowsPath(getattr(config, name)).name for name in ("data", "start")}


def model_tensors(model: Any) -> tuple[Tensors, dict[str, Any]]:
    """Of a `TrainedModel`."""
    facts = {
        "config": config_facts(model.config),
        "structure": model.world.structure,
        "critics": model.policy.critics.shapes[0][0],
        "history": model.world.domain.layout.history,
        **{name: getattr(model, name) for name in CHOSEN},
    }
    parts = nn.ModuleDict({"world": model.world, "space": model.space, "policy": model.policy})
    if model.clone is not model.policy:
        parts["clone"] = model.clone
    return parts.state_dict() | nested("memory", _each_observation_once(model.memory)), facts


def model_fields(tensors: Tensors, facts: Mapping[str, Any], device: torch.device | str) -> dict[str, Any]:
    """The inverse: what a `TrainedModel` is made from."""
    config, unused = overlay(Config(), facts["config"]), torch.Generator()
    domain = Domain.shaped_like(section("world.domain", tensors), facts["history"])
    tasks, size = tensors["space.anchors"].shape
    attends = "world.encoder.attention.flat" in tensors
    policy = domain.new_policy(size + domain.action_size, config.policy.learner.width, unused, facts["critics"])
    world = WorldModel(domain, Structure(*facts["structure"]), config.model, unused, attends)
    parts = {"world": world, "space": TaskSpace(config.model.z_size, size, tasks), "policy": policy}
    for name, part in parts.items():
        part.load_state_dict(section(name, tensors))
        part.requires_grad_(False).to(device)
    memory = _whole_rows(section("memory", tensors)).to(device)
    return {
        **parts,
        **{name: facts[name] for name in CHOSEN},
        "config": config,
        "clone": policy.with_weights(weights) if (weights := section("clone", tensors)) else policy,
        "memory": replace(memory, exogenous=domain.layout.exogenous, history=domain.layout.history),
        "thresholds": Thresholds(*facts["thresholds"]),
        "obs_names": tuple(facts["obs_names"]),
    }


def _each_observation_once(logs: Logs) -> Tensors:
    """`next_obs` is kept only for the rows, `breaks`, in which it is not the next row's `obs`."""
    breaks = (logs.data.next_obs != logs.data.obs.roll(-1, 0)).any(1).nonzero()[:, 0]
    return logs.tensors() | {"next_obs": logs.data.next_obs[breaks], "breaks": breaks}


def _whole_rows(tensors: Tensors) -> Logs:
    next_obs = tensors["obs"].roll(-1, 0).index_copy(0, tensors["breaks"], tensors["next_obs"])
    return Logs.from_tensors(tensors | {"next_obs": next_obs})


def packed(value: Any, name: str, tensors: Tensors) -> Any:
    """Nested dicts, lists and named tuples as JSON. Their tensors are added to `tensors`, and leave their names."""
    if isinstance(value, Tensor):
        tensors[name] = value
        return {"tensor": name}
    value = value._asdict() if hasattr(value, "_asdict") else value
    if isinstance(value, Mapping):
        return {key: packed(each, f"{name}.{key}", tensors) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [packed(each, f"{name}.{place}", tensors) for place, each in enumerate(value)]
    return value


def unpacked(value: Any, tensors: Tensors) -> Any:
    """The inverse, with dicts for named tuples."""
    if isinstance(value, dict):
        return tensors[value["tensor"]] if "tensor" in value else {k: unpacked(x, tensors) for k, x in value.items()}
    return [unpacked(each, tensors) for each in value] if isinstance(value, list) else value
