"""Refuse settings that cannot fit in memory, before any work."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from math import inf
from pathlib import Path

from ..config import Config
from ..config_files import setting
from ..errors import MetamodelError
from ..eval.protocol import BATCH
from ..train.rounds import ROUND
from ..train.stages import planned_updates


def check_memory(config: Config, obs_size: int, action_size: int, learns: bool = True) -> None:
    """Each estimate is a floor, so nothing that could have run is refused."""
    for numbers, names in _needs(config, obs_size, action_size, learns):
        if 4 * numbers > (limit := memory_limit()):
            name = max(names.split(), key=lambda name: setting(config, name) / max(1, setting(Config(), name)))
            raise MetamodelError(
                f"{name} = {setting(config, name):,} needs at least {4 * numbers / 10**9:,.1f} GB of memory, "
                f"and there are {limit / 1e9:.1f} GB"
            )


def memory_limit() -> float:
    """In bytes: the machine's, its container's, or what is left of the address space that this process is allowed."""
    if sys.platform == "win32":
        return 2.0**40
    import resource

    page, allowed = os.sysconf("SC_PAGE_SIZE"), resource.getrlimit(resource.RLIMIT_AS)[0]
    limits = [page * os.sysconf("SC_PHYS_PAGES"), _first_number("/sys/fs/cgroup/memory.max") or inf]
    if allowed != resource.RLIM_INFINITY:
        limits.append(allowed - page * _first_number("/proc/self/statm"))
    return min(limits)


def _first_number(path: str) -> int:
    """Or 0, where the system has no such file or sets no limit."""
    with suppress(OSError, ValueError):
        return int(Path(path).read_text().split()[0])
    return 0


def _needs(config: Config, obs: int, action: int, learns: bool) -> Iterator[tuple[int, str]]:
    """How many numbers are held at once, and the settings that decide it."""
    model, row, stages = config.model, 2 * obs + action + 1, planned_updates(config) if learns else {}
    for name in ("mpc", "guided") * (not config.model_free):
        search = getattr(config, name)
        plans, paths = 3 * search.plans * search.horizon * action, 2 * search.particles * model.width
        yield (
            min(BATCH, config.tasks.test_count) * (plans + paths),
            f"{name}.plans {name}.horizon {name}.particles model.width",
        )
    if not config.model_free:
        steps = config.imagination.rollouts_for(action) * config.imagination.horizon
        yield steps * model.depth * model.width, "imagination.rollouts imagination.horizon model.depth model.width"
    if config.env and learns:
        yield 2 * config.collect.steps * row, "collect.steps"
        yield config.collect.checkpoints * 3 * 64**2, "collect.checkpoints"
    learners = ["collect"] * (learns and bool(config.env) and config.collect.policies == "trained")
    for name in learners + ["policy"] * bool({"policy", "actor-critic"} & {*stages}):
        learner = getattr(config, name).learner
        pooled = min(ROUND, config.policy.updates // 4) if name == "policy" and "actor-critic" in stages else 1
        yield 12 * learner.width**2, f"{name}.learner.width"
        yield learner.batch * (6 * learner.width + pooled * row), f"{name}.learner.batch {name}.learner.width"
        if name == "collect":
            yield (
                (config.collect.oracle_steps + config.collect.ood_oracle_steps) * row,
                "collect.oracle_steps collect.ood_oracle_steps",
            )
    if {"model", "encoder"} & {*stages}:
        width, rows = model.encoder_width, 4 * model.context_rows
        yield 4 * width * (width + model.z_size), "model.encoder_width model.z_size"
        yield 2 * rows * (2 * width + model.z_size), "model.context_rows model.encoder_width model.z_size"
        yield 2 * model.rows_per_task * model.width, "model.rows_per_task model.width"
        yield 16 * config.objective.negative_count * width * (config.method == "corro"), "objective.negative_count"
        yield 4 * model.width**2 * (config.method in ("unicorn-ss", "corro")), "model.width"
    if "model" in stages:
        layers, sizes = model.members * model.depth * model.width, "model.members model.depth model.width"
        yield 4 * model.members * model.width * ((model.depth - 1) * model.width + row), sizes
        yield (
            2 * layers * model.tasks_per_batch * model.rows_per_task,
            f"{sizes} model.tasks_per_batch model.rows_per_task",
        )
        yield model.z_size * (8 * model.z_size + 2048), "model.z_size"
    if "transformer" in stages:
        sizes = " ".join(f"transformer.{x}" for x in ("layers", "width", "batch", "history", "prompt"))
        it = config.transformer
        yield it.layers * it.width * (48 * it.width + 8 * it.batch * (it.history + it.prompt)), sizes
    if "macaw" in stages:
        sizes, macaw = "macaw.latent macaw.width macaw.rows_per_task", config.macaw
        yield macaw.width * (8 * macaw.latent * macaw.width + 16 * macaw.rows_per_task), sizes
