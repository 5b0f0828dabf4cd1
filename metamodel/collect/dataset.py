"""A collected dataset on disk, and the shared cache that holds them.

A folder holds `dataset.json`, the training logs, the behaviour checkpoints, and one oracle file for each test set.
Files are named after everything that decides their content, so a changed setting never reuses a stale one.
"""

import hashlib
import inspect
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

from ..config import Config
from ..config_files import differences, overlay
from ..data.logs import Logs
from ..envs.family import FamilyError
from ..envs.registry import GYM_PREFIX, named_modules
from ..errors import MetamodelError
from ..storage import Tensors, read_json, read_tensors
from ..workers.users_code import code_digest
from . import shipped
from .behaviour import Checkpoint, checkpoints, expert_checkpoints
from .benchmark import Benchmark
from .quality import Cut, cut_by_quality
from .sac import SacJob

COLLECTOR_VERSION = 1  # raise it when the same settings come to give other data
MANIFEST = "dataset.json"
LOGS_FILE = "logs.safetensors"
MANIFEST_KEYS = ("env", "split", "tasks", "collect", "level_off")
REMEDY = "Delete that file to collect it again"


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "metamodel"
    return Path(os.environ.get("METAMODEL_CACHE") or default).absolute()


def collected_with(folder: Path) -> dict:
    """The settings that made the dataset in `folder`, as a table of a run's config."""
    stored = read_json(folder / MANIFEST, "a dataset")["config"]
    return {key: value for key, value in stored.items() if key in MANIFEST_KEYS}


def mismatches(folder: Path, config: Config) -> Iterator[str]:
    """Where `config` asks for other data than `folder` holds."""
    held = overlay(Config(), collected_with(folder))
    if held.collect.policies == "shipped":  # then nothing was trained, or could have levelled off
        held = replace(held, level_off=config.level_off)
    return differences(_data_settings(held), _data_settings(config))


def _data_settings(config: Config) -> dict:
    return {key: value for key, value in asdict(config).items() if key in MANIFEST_KEYS}


class Dataset:
    def __init__(self, config: Config, folder: Path | None = None, cache: Path | None = None) -> None:
        try:
            self.config, self.benchmark = config, Benchmark.of(config)
        except FamilyError as error:
            raise MetamodelError(str(error)) from error
        self.test_sets: list[str] = ["iid", *self.benchmark.split.test_ranges]
        self.without_oracle: set[str] = set()
        self.is_shipped = config.collect.policies == "shipped"
        self.has_expert = self.benchmark.family.defines("expert")
        self.is_trained = not (self.is_shipped or self.has_expert)
        self.levels_off = config.level_off and self.is_trained
        name = "".join(letter if letter.isalnum() else "_" for letter in config.env)
        helpers = code_digest(*named_modules(config.env), apart_from=type(self.benchmark.family).__module__)
        # Trajectories drift apart between MuJoCo's versions, so one's logs are not another's.
        self.folder = folder or (cache or cache_root()) / f"{name}-{self.key}{helpers}-mujoco{version('mujoco')}"
        self.logs_path = self.folder / LOGS_FILE
        self.is_learned_from = not config.data or folder is not None  # or the user brought logs of their own

    @property
    def sizes(self) -> tuple[int, int]:
        """Of an observation and of an action."""
        obs, action = self.benchmark.family.spaces
        return obs.shape[0], action.shape[0]

    def job(self, name: str) -> SacJob:
        settings, benchmark = self.config.collect, self.benchmark
        steps = {"train": settings.steps, "iid": settings.oracle_steps}.get(name, settings.ood_oracle_steps)
        if self.is_shipped:
            settings = replace(settings, learner=replace(settings.learner, width=shipped.WIDTH))
        stages = settings.checkpoints if name == "train" else min(shipped.ORACLE_CHECKPOINTS, settings.checkpoints)
        tasks, level_off = (benchmark.tasks[name], benchmark.features(name)), name == "train" and self.levels_off
        return SacJob(name, benchmark.family, *tasks, settings, steps, stages, level_off)

    def shipped_path(self, name: str) -> Path | None:
        """The file in the package that has a set's policies, if any."""
        if not self.is_shipped:
            return None
        if name == "train":
            return shipped.behaviour_path(self.config)
        return shipped.oracle_path(self.config, self.benchmark, name)

    def ready_made(self, name: str) -> Tensors | None:
        """A set's checkpoints, if they need no training: the family's expert, or those that ship."""
        stages, is_oracle = self.job(name).stages, name != "train"
        if self.has_expert:
            return expert_checkpoints(1 if is_oracle else stages)
        return shipped.read_checkpoints(path, stages, is_oracle) if (path := self.shipped_path(name)) else None

    def train_no_oracle_beyond(self, other: "Dataset") -> None:
        """Sets of tasks that `other` does not have then get an oracle only if it is ready made."""
        known = {other.policies_path(name).name for name in other.test_sets}
        new = (name for name in self.test_sets if self.policies_path(name).name not in known)
        self.without_oracle = {name for name in new if not self.ready_made(name)}

    @property
    def oracle_sets(self) -> list[str]:
        return [name for name in self.test_sets if name not in self.without_oracle]

    def policies_path(self, name: str) -> Path:
        if name == "train":
            return self.folder / "behaviour.safetensors"
        job, path = self.job(name), self.shipped_path(name)
        made_by = [job.tasks.round(9).tolist(), path.name if path else job.steps]
        return self.folder / f"oracle-{name}-{_digest(made_by)}.safetensors"

    def policies(self, name: str) -> Tensors:
        """A set's checkpoints; for `train` also its learner, if any, and for a test set its reference returns."""
        return read_tensors(self.policies_path(name), "policies", REMEDY)[0]

    def checkpoints(self, name: str) -> list[Checkpoint]:
        return checkpoints(self.job(name), self.policies(name))

    @cached_property
    def logs(self) -> Logs:
        return Logs.from_tensors(read_tensors(self.logs_path, "logs", REMEDY)[0])

    @cached_property
    def cut(self) -> Cut:
        """The part of the logs that is learned from."""
        return cut_by_quality(self.logs, self.job("train"), self.config.quality)

    @property
    def files(self) -> list[Path]:
        """The logs come last: with them, a folder counts as a dataset."""
        return [*map(self.policies_path, ["train", *self.oracle_sets]), self.logs_path]

    def lock(self) -> FileLock:
        self.folder.mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder / ".lock")

    def missing(self) -> list[str]:
        absent = [name for name in self.oracle_sets if not self.policies_path(name).exists()]
        return absent if self.policies_path("train").exists() and self.logs_path.exists() else ["train", *absent]

    def manifest(self) -> dict:
        return {"config": _data_settings(self.config)}

    @cached_property
    def key(self) -> str:
        settings = asdict(self.config.collect) | {"oracle_steps": 0, "ood_oracle_steps": 0}
        if not self.is_shipped:  # a trained collector is named by its own settings
            del settings["policies"]
        settings |= {"level_off": True} if self.levels_off else {}
        family = type(self.benchmark.family)
        # A user's own family is likely to be edited between runs.
        source = "" if family.__module__.startswith("metamodel.") else inspect.getsource(inspect.getmodule(family))  # type: ignore[arg-type]
        if self.config.env.startswith(GYM_PREFIX):
            source += self.benchmark.family.summary  # names the arrays that the tasks' numbers scale
        for path in shipped.family_files(self.config.env) if self.is_shipped else ():
            source += hashlib.sha256(path.read_bytes()).hexdigest()
        return _digest([COLLECTOR_VERSION, source, self.benchmark.tasks["train"].round(9).tolist(), settings])


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]
