"""Where a run's logs come from: the collector, or the user's own data."""

from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from ..collect.dataset import LOGS_FILE, Dataset, collected_with, mismatches
from ..config import ColumnSettings, Config
from ..config_files import Table, build_config, named_in
from ..data.arrays import logs_from_arrays
from ..data.clock import check_time_step
from ..data.doubts import check_episodes
from ..data.logs import Logs
from ..data.table_files import open_tables
from ..data.table_logs import read_tables
from ..data.typed_tables import is_frame, open_frame
from ..envs import Family
from ..errors import MetamodelError, within_memory
from ..storage import read_tensors
from ..train.stages import planned_updates
from .agreement import check_agreement
from .fingerprint import COLLECTED, collected_fingerprint, is_collected
from .folder import stored_config
from .start import inherited_settings

InMemory = Any  # a data frame, or for each task a data frame or a mapping of arrays
FROM_PYTHON = "<arrays>"  # what `Config.data` says of logs that were passed in memory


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
    data = Path(config.data).expanduser()
    data = data.parent.resolve() / data.name if data.is_file() else data.resolve()  # a link's suffix says its format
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
        if is_same and fnmatchcase(collected_fingerprint(data), config.data_fingerprint.partition(" ")[0]):
            return replace(config, data=str(data))
    raise MetamodelError(
        f"{folder} learned from {config.data}, which is gone; run its train command with the new --data"
    )


def open_dataset(config: Config, cache: Path | None = None) -> Dataset | None:
    """The family's tasks, oracles and behaviour policies: in the folder that `collect` wrote, or in the cache."""
    if not config.env:
        return None
    return Dataset(config, Path(config.data) if is_collected(config.data) else None, cache)


class OwnLogs(NamedTuple):
    logs: Logs
    names: list[str]
    columns: ColumnSettings
    """By their full names, if the logs were tables."""
    time_step: float = 0.0
    """The usual one between rows, in the time column's units, which are seconds for dates. 0 if there is none."""


@within_memory("reading the data", "Keep fewer episodes of each task")
def read_own(
    data: Path | InMemory, columns: ColumnSettings, allow_pickle: bool, family: Family | None = None, new: bool = False
) -> OwnLogs:
    """`new` logs are for a model that exists: `columns` may be those of its run."""
    from ..data.reading import read_logs

    source, found = str(data) if isinstance(data, Path) else "the data", []
    if isinstance(data, Path):
        found = open_tables(data, columns) if columns != ColumnSettings() else []
    elif is_frame(data):
        found = [open_frame(data, source)]
    elif isinstance(data, list | tuple) and all(map(is_frame, data)):
        found = [open_frame(frame, f"data[{index}]") for index, frame in enumerate(data)]
    if found:
        own = OwnLogs(*read_tables(found, columns, new))
    elif columns != ColumnSettings() and not new:
        raise MetamodelError(f"[columns] describes tables, and {source} has no .csv, .tsv or .parquet table")
    elif isinstance(data, Path):
        obs_size, released = (family.spaces[0].shape[0], family.released_columns) if family else (None, (0, 0))
        own = OwnLogs(*read_logs(data, allow_pickle, obs_size, released), columns)
    else:
        own = OwnLogs(logs_from_arrays(data), [f"data[{index}]" for index in range(len(data))], columns)
    check_episodes(source, own.logs)
    return own


def read_new(
    data: Path, config: Config, allow_pickle: bool, time_step: float = 0.0
) -> tuple[Logs, list[str], ColumnSettings]:
    """Logs to test the model of `config` on, which learned at `time_step`; with their names and columns."""
    if is_collected(str(data)):
        logs = Logs.from_tensors(read_tensors(data / LOGS_FILE, "logs")[0])
        return logs, [f"task {index}" for index in range(logs.task_count)], config.columns
    own = read_own(data, config.columns, allow_pickle, new=True)
    check_time_step(str(data), own.time_step, time_step)
    return own.logs, own.names, own.columns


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
        if own.logs.exogenous:
            raise MetamodelError(f"{source} has exogenous inputs, and {config.env} has none")
        if (widths := own.logs.widths) != dataset.sizes:
            raise MetamodelError(
                f"the data's observations and actions are {widths} wide, and {config.env}'s {dataset.sizes}"
            )
        check_agreement(source, config.env, own.logs, dataset.benchmark)
    return own
