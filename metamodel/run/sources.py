"""Where a run's logs come from: the collector, or the user's own data."""

import hashlib
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..collect.dataset import LOGS_FILE, MANIFEST, Dataset, collected_with, mismatches
from ..config import ColumnSettings, Config
from ..config_files import Table, build_config, named_in
from ..data import tables
from ..data.arrays import logs_from_arrays
from ..data.doubts import check_episodes
from ..data.logs import Logs, Transitions
from ..data.table_logs import read_tables
from ..envs import Family
from ..envs.registry import GYM_PREFIX
from ..errors import MetamodelError
from ..meta_model import MetaModel
from ..seeds import torch_rng
from ..storage import read_tensors
from ..train.stages import planned_updates
from .agreement import check_agreement
from .folder import COLLECTED, stored_config
from .start import inherited_settings

InMemory = Any  # a data frame, or for each task a data frame or a mapping of arrays
FROM_PYTHON = "<arrays>"  # what `Config.data` says of logs that were passed in memory
HELD_OUT_SHARE = 0.2
MOST_HELD_OUT = 20  # tasks: each takes seconds to score


def run_config(*tables: Table) -> Config:
    """The config that these tables ask for. A folder written by `collect` brings the settings that made it."""
    config = build_config(*tables)
    asked = {name for table in tables for name in named_in(table, config)} - {"asked", "data_fingerprint"}
    tables = (*tables, {"asked": sorted(asked)})
    if config.start:
        folder = Path(config.start).expanduser().resolve()
        tables = (inherited_settings(folder), *tables, {"start": str(folder)})
    config = build_config(*tables)
    if not (config.env or config.data):
        raise MetamodelError("give --env (see `metamodel envs`) or --data")
    if config.data in ("", FROM_PYTHON):
        return config
    data = Path(config.data).expanduser().resolve()
    if not data.exists():
        raise MetamodelError(f"{config.data} does not exist")
    if is_collected(str(data)):
        config = build_config(collected_with(data), *tables)
        if changed := next(mismatches(data, config), None):
            raise MetamodelError(f"{data} was collected with other settings: {changed}")
    return replace(config, data=str(data))


def relocated(folder: Path) -> Config:
    """The run's config. If it learned from a folder that `collect` wrote, and the two have moved, that is found."""
    config = stored_config(folder)
    if not config.data_fingerprint.startswith(COLLECTED):
        return config
    parts, places = Path(config.data).parts, (folder.resolve(), *folder.resolve().parents)
    for data in (place.joinpath(*parts[start:]) for start in range(len(parts)) for place in places):
        is_same = is_collected(str(data)) and not next(mismatches(data, config), None)
        if is_same and _collected_fingerprint(data).startswith(config.data_fingerprint.partition(" ")[0]):
            return replace(config, data=str(data))
    raise MetamodelError(
        f"{folder} learned from {config.data}, which is gone; run its train command with the new --data"
    )


def _collected_fingerprint(data: Path) -> str:
    with (data / LOGS_FILE).open("rb") as file:
        return COLLECTED + hashlib.file_digest(file, "sha256").hexdigest()[:16] + " "


def open_dataset(config: Config, cache: Path | None = None) -> Dataset | None:
    """The family's tasks, oracles and behaviour policies: in the folder that `collect` wrote, or in the cache."""
    if not config.env:
        return None
    return Dataset(config, Path(config.data) if is_collected(config.data) else None, cache)


def users_package(env: str) -> str:
    """The top-level module that `module:Class` or `gym/module:ID` names, if any."""
    return env.removeprefix(GYM_PREFIX).partition(":")[0].partition(".")[0] if ":" in env else ""


def is_collected(data: str) -> bool:
    """A user's own folder may well hold a `dataset.json` too."""
    return bool(data) and all((Path(data) / name).is_file() for name in (MANIFEST, LOGS_FILE))


class OwnLogs(NamedTuple):
    logs: Logs
    names: list[str]
    columns: ColumnSettings
    """By their full names, if the logs were tables."""


def read_own(
    data: Path | InMemory, columns: ColumnSettings, allow_pickle: bool, family: Family | None = None, new: bool = False
) -> OwnLogs:
    """`new` logs are for a model that exists: one task will do, and `columns` may be those of its run."""
    from ..data.reading import read_logs

    source, found = str(data) if isinstance(data, Path) else "the data", []
    if isinstance(data, Path):
        found = [tables.Table.open(file) for file in tables.table_files(data) if columns != ColumnSettings()]
    elif tables.is_frame(data):
        found = [tables.Table.open(data, source)]
    elif isinstance(data, list | tuple) and all(map(tables.is_frame, data)):
        found = [tables.Table.open(frame, f"data[{index}]") for index, frame in enumerate(data)]
    if found:
        own = OwnLogs(*read_tables(found, columns, new))
        if own.logs.task_count == 1 and not new:
            raise MetamodelError(
                f"{source} holds a single task, and meta-learning needs at least 2 tasks: "
                "name the column that tells them apart as columns.task, or give a table for each"
            )
    elif columns != ColumnSettings() and not new:
        raise MetamodelError(f"[columns] describes tables, and {source} has no .csv, .tsv or .parquet table")
    elif isinstance(data, Path):
        obs_size, released = (family.spaces[0].shape[0], family.released_columns) if family else (None, (0, 0))
        own = OwnLogs(*read_logs(data, allow_pickle, obs_size, released, one_will_do=new), columns)
    else:
        own = OwnLogs(logs_from_arrays(data, new), [f"data[{index}]" for index in range(len(data))], columns)
    check_episodes(source, own.logs)
    return own


def read_new(data: Path, config: Config, allow_pickle: bool) -> OwnLogs:
    """Logs to test the model of `config` on."""
    if not is_collected(str(data)):
        return read_own(data, config.columns, allow_pickle, new=True)
    logs = Logs.from_tensors(read_tensors(data / LOGS_FILE, "logs")[0])
    return OwnLogs(logs, [f"task {index}" for index in range(logs.task_count)], config.columns)


def own_logs(config: Config, dataset: Dataset | None, in_memory: InMemory | None, allow_pickle: bool) -> OwnLogs | None:
    """Those that a run is to learn from."""
    if not config.data or is_collected(config.data):
        return None
    if config.quality != "all":
        raise MetamodelError("--quality cuts the collector's logs by checkpoint, and your own data has none")
    family, source = dataset.benchmark.family if dataset else None, config.data if in_memory is None else "the data"
    data = Path(config.data) if in_memory is None else in_memory
    own = read_own(data, config.columns, allow_pickle, family, new=bool(config.start))
    if not own.logs.has_rewards and (dataset or config.model_free or "actor-critic" in planned_updates(config)):
        needs = "--env" if dataset else "a model-free run" if config.model_free else config.method
        raise MetamodelError(f"{source} has no rewards, which {needs} needs; the default method without --env does not")
    if family and dataset:
        if (widths := own.logs.widths) != dataset.sizes:
            raise MetamodelError(
                f"the data's observations and actions are {widths} wide, and {config.env}'s {dataset.sizes}"
            )
        check_agreement(source, config.env, own.logs, dataset.benchmark)
    return own


def fingerprint(config: Config, logs: Logs | None, dataset: Dataset | None, start: MetaModel | None = None) -> str:
    """Stands for what can change under the same config: the user's logs, their code, and the model gone on from."""
    parts: list[Any] = [column.contiguous().numpy().data for column in logs.tensors().values()] if logs else []
    if dataset and users_package(config.env) and not config.data:
        parts.append(dataset.key.encode())
    if users_package(config.method):
        parts.append(inspect.getsource(import_module(config.method.partition(":")[0])).encode())
    if start:
        parts += [weights.numpy().tobytes() for weights in start.world.parameters()]
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    collected = _collected_fingerprint(Path(config.data)) if is_collected(config.data) else ""
    return collected + (digest.hexdigest()[:16] if parts else "")


@dataclass(frozen=True)
class HeldOut:
    """Two episodes of each of some tasks: one as the context, one to predict."""

    contexts: list[Transitions]
    probes: list[Transitions]

    @staticmethod
    def of(tasks: Sequence[Transitions], pairs: int, generator: torch.Generator) -> "HeldOut":
        """`pairs` pairs, from the tasks in turn. A task with one episode has it cut in two."""
        drawn = []
        for index in range(pairs):
            rows = tasks[index % len(tasks)]
            ends = ((rows.terminated | rows.truncated).nonzero()[:, 0] + 1).tolist()
            edges = [0, *ends] if len(ends) > 1 else [0, rows.size // 2, rows.size]
            chosen = torch.randperm(len(edges) - 1, generator=generator)[:2].tolist()
            drawn.append([rows.rows(slice(edges[i], min(edges[i + 1], edges[i] + 1000))) for i in chosen])
        return HeldOut([pair[0] for pair in drawn], [pair[1] for pair in drawn])


def held_out_places(tasks: int, seed: int) -> list[int]:
    """With only two tasks, none can be spared."""
    count = min(max(1, int(HELD_OUT_SHARE * tasks)), MOST_HELD_OUT) if tasks > 2 else 0
    return sorted(torch.randperm(tasks, generator=torch_rng(seed, "held-out tasks"))[:count].tolist())


def hold_out_tasks(logs: Logs, seed: int) -> tuple[Logs, list[Transitions]]:
    """Training logs and held-out tasks.

    The training logs are moved up within `logs`, which is spoilt: a copy would double the memory needed.
    """
    held, tasks = set(held_out_places(logs.task_count, seed)), logs.tasks()
    spared, offsets = [Transitions.join([tasks[index]]) for index in sorted(held)], [0]
    for task in (task for index, task in enumerate(tasks) if index not in held):
        offsets.append(offsets[-1] + task.size)
        for whole, part in zip(logs.data, task, strict=True):
            whole.numpy()[offsets[-2] : offsets[-1]] = part.numpy()  # unlike torch, NumPy copies overlaps safely
    return Logs(logs.data.rows(slice(offsets[-1])), torch.tensor(offsets)), spared
