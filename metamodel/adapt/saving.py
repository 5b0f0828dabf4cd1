"""A trained model, and all that an agent has added to it, as tensors and JSON."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict, replace
from typing import Any, TypeVar

import torch
from torch import nn

from ..config import Config
from ..config_files import overlay
from ..data.logs import Logs
from ..model.domain import Domain
from ..model.estimate import Novelty, TaskEstimate, Thresholds
from ..model.residual import Residual
from ..model.task_space import TaskSpace
from ..model.world import Structure, WorldModel
from ..planners.actor_critic import ActorCritic
from ..storage import Tensors, nested, section
from .knowledge import Controller, Episode, Knowledge, Taught
from .trained import TrainedModel

Facts = Mapping[str, Any]
Model = TypeVar("Model", bound=TrainedModel)
ESTIMATED = ("task", "motors", "unmirrored")


def model_tensors(model: TrainedModel) -> tuple[Tensors, Facts]:
    facts = {
        "config": asdict(model.config),
        "structure": model.world.structure,
        "critics": model.policy.critics.shapes[0][0],
        "thresholds": model.thresholds,
        "flattery": model.flattery,
        "history": model.world.domain.layout.history,
        "obs_names": model.obs_names,
        "time_step": model.time_step,
        "default_planner": model.default_planner,
    }
    parts = nn.ModuleDict({"world": model.world, "space": model.space, "policy": model.policy})
    if model.familiar_policy is not model.policy:
        parts["familiar_policy"] = model.familiar_policy
    return parts.state_dict() | nested("memory", model.memory.tensors()), facts


def stored_model(kind: type[Model], tensors: Tensors, facts: Facts, device: torch.device | str) -> Model:
    config, unused = overlay(Config(), facts["config"]), torch.Generator()
    domain = Domain.shaped_like(section("world.domain", tensors), facts["history"])
    tasks, size = tensors["space.anchors"].shape
    attends = "world.encoder.attention.flat" in tensors
    world = WorldModel(domain, Structure(*facts["structure"]), config.model, unused, attends)
    space = TaskSpace(config.model.z_size, size, tasks)
    policy = domain.new_policy(size + domain.action_size, config.policy.learner.width, unused, facts["critics"])
    for name, part in (("world", world), ("space", space), ("policy", policy)):
        part.load_state_dict(section(name, tensors))
        part.requires_grad_(False).to(device)
    familiar = _with_weights(policy, weights) if (weights := section("familiar_policy", tensors)) else policy
    memory = Logs.from_tensors(section("memory", tensors)).to(device)
    memory = replace(memory, exogenous=domain.layout.exogenous, history=domain.layout.history)
    chosen = Thresholds(*facts["thresholds"]), facts["default_planner"], facts["flattery"]
    return kind(config, world, space, policy, familiar, memory, *chosen, tuple(facts["obs_names"]), facts["time_step"])


def knowledge_tensors(knowledge: Knowledge) -> tuple[Tensors, Facts]:
    """Each distinct policy is stored once, and is known by its place. The offline ones have the first two."""
    model, estimate, controller, candidate, best, rounds, promised, taught = knowledge
    tensors, facts = model_tensors(model)
    learned = dict.fromkeys([controller.net, candidate, best.controller.net if best else candidate])
    nets = [model.policy, model.familiar_policy, *(net for net in learned if not model.is_offline(net))]
    for place, net in enumerate(nets[2:], start=2):
        tensors |= nested(f"policies.{place}", net.state_dict())
    tensors |= nested("estimate", {name: getattr(estimate, name) for name in ESTIMATED})
    tensors |= nested("residual", estimate.residual._asdict() if estimate.residual else {})
    tensors |= {"best.rewards": best.rewards} if best else {}
    tensors |= (
        {} if taught is None else nested("taught", {name: x for name, x in taught._asdict().items() if x is not None})
    )
    return tensors, {
        **facts,
        "policies": len(nets),
        "estimate": {name: x for name, x in estimate._asdict().items() if name not in (*ESTIMATED, "residual")},
        "controller": [nets.index(controller.net), controller.boldness],
        "candidate": nets.index(candidate),
        "best": best and [nets.index(best.controller.net), best.controller.boldness, best.terminated, best.cut_short],
        "rounds": rounds,
        "promised": promised,
    }


def stored_knowledge(tensors: Tensors, facts: Facts, device: torch.device | str) -> Knowledge:
    model = stored_model(TrainedModel, tensors, facts, device)
    nets = [model.policy, model.familiar_policy]
    for place in range(len(nets), facts["policies"]):
        nets.append(_with_weights(model.policy, section(f"policies.{place}", tensors)))
    fields, residual = facts["estimate"] | section("estimate", tensors), section("residual", tensors)
    fields |= {"novelty": Novelty(*fields["novelty"]), "residual": Residual(**residual) if residual else None}
    estimate = TaskEstimate(**fields)
    best = None
    if facts["best"]:
        place, boldness, terminated, cut_short = facts["best"]
        best = Episode(Controller(nets[place], boldness), tensors["best.rewards"], terminated, cut_short)
    place, boldness = facts["controller"]
    controller, candidate = Controller(nets[place], boldness), nets[facts["candidate"]]
    progress = facts["rounds"], facts["promised"]
    return Knowledge(
        model,
        estimate,
        controller,
        candidate,
        best,
        *progress,
        Taught(**taught) if (taught := section("taught", tensors)) else None,
    )


def _with_weights(like: ActorCritic, weights: Tensors) -> ActorCritic:
    net = like.told_a_goal(len(weights["goal_scaler.mean"])) if "goal_scaler.mean" in weights else deepcopy(like)
    net.load_state_dict(weights)
    return net
