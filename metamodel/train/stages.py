"""The stages of learning that a config asks for, what each depends on, and how long it takes."""

import time
from collections.abc import Mapping
from dataclasses import asdict
from functools import cache

import torch

from ..config import BACKBONES, Config
from ..methods.registry import find_objective
from ..seeds import seed_for

TYPICAL_MOTORS = 6  # for estimates of time
SOURCES = ("env", "data", "data_fingerprint", "split", "quality", "seed", "threads", "tasks", "collect", "model")
DEPENDS_ON = {
    "history": (),
    "structure": (),
    "encoder": ("method", "objective"),
    "actor-critic": ("method", "objective", "policy"),
    "transformer": ("method", "objective", "policy", "transformer"),
    "macaw": ("policy", "macaw"),
    "model": ("method", "objective"),
    "all-tasks": ("method", "objective"),
    "policy": ("method", "objective", "policy"),
    "imagination": ("method", "objective", "policy", "imagination"),
}


def trains_jointly(config: Config) -> bool:
    return config.method in ("unicorn-ss", "pooled") and not config.model_free


def planned_updates(config: Config) -> dict[str, int]:
    objective, stages = None if config.start else find_objective(config.method), {}  # that run's encoder is kept
    if objective and objective.has_loss and not trains_jointly(config):
        stages["encoder"] = config.model.updates
    if backbone := BACKBONES.get(config.method):
        return stages | {backbone: getattr(config, backbone).updates}
    if config.model_free or (objective and (objective.attends or not objective.has_loss)):
        stages["actor-critic"] = config.policy.updates
    with_model = {"model": config.model.updates, "policy": config.policy.updates}
    with_model["imagination"] = config.imagination.updates
    return stages if config.model_free else stages | with_model


def stage_key(config: Config, stage: str) -> str:
    """The same for all runs in which the stage gives the same result."""
    settings, names = asdict(config), (*SOURCES, *DEPENDS_ON[stage])
    settings["collect"] |= {"oracle_steps": 0, "ood_oracle_steps": 0}  # nothing is learned from the oracles
    if stage == "encoder" and config.method in BACKBONES:
        settings["method"] = config.method.removesuffix("-dt")
    if stage in ("model", "all-tasks") and "actor-critic" in planned_updates(config):
        names = (*names, "policy")
    if config.level_off:
        names = (*names, "level_off")
    return f"{stage}-{seed_for([settings[name] for name in names]):x}"


def learning_seconds(config: Config) -> float:
    """A rough estimate for one core of this machine, good to a factor of 2."""
    model, learner, transformer, macaw = config.model, config.policy.learner, config.transformer, config.macaw
    rows = model.tasks_per_batch * model.rows_per_task
    encoding = 4 * model.tasks_per_batch * model.context_rows * model.encoder_width**2
    acting = learner.batch * learner.width**2 * (7 if config.policy.regulariser == "brac" else 4)
    # For each update: seconds spent outside matrix products, and rows times the weights that they pass.
    costs: Mapping[str, tuple[float, float]] = {
        "encoder": (2e-3, encoding + 3 * rows * model.width**2),
        "model": (7e-3, encoding + model.members * (rows + model.width) * model.depth * model.width**2),
        "actor-critic": (2e-3, acting + encoding / 3),
        "policy": (1e-3, acting / 2),
        "imagination": imagination_cost(config),
        "transformer": (6e-3, 14 * transformer.batch * transformer.history * transformer.layers * transformer.width**2),
        "macaw": (1e-2, 10 * (macaw.tasks_per_batch * macaw.rows_per_task + 4 * macaw.latent) * macaw.width**2),
    }
    return sum(count * update_seconds(*costs[stage]) for stage, count in planned_updates(config).items())


def imagination_cost(config: Config, motors: int = TYPICAL_MOTORS) -> tuple[float, float]:
    """Of one update of the policy in the model, for `update_seconds`."""
    model, settings = config.model, config.imagination
    weights = model.depth * model.width**2 + 2 * config.policy.learner.width**2
    return 3e-3 * settings.horizon, settings.rollouts_for(motors) * settings.horizon * weights


def update_seconds(overhead: float, products: float) -> float:
    return overhead + 6 * products / _flops()


@cache
def _flops() -> float:
    x, timings = torch.ones(256, 256), []
    for _ in range(20):
        start = time.perf_counter()
        torch.mm(x, x)
        timings.append(time.perf_counter() - start)
    return 2 * 256**3 / min(timings)


def duration_text(seconds: float) -> str:
    return f"{seconds / 3600:.1f} hours" if seconds > 5400 else f"{seconds / 60:.1f} minutes"
