"""From a study file to its cells: one checked config each."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.resources import files
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from ..config import Config
from ..config_files import AS_VERSION_1, Table, identity, is_of_version_1, read_table
from ..errors import MetamodelError
from ..report.study_cells import STUDY_FILE
from ..run.folder import stored_config
from ..run.sources import run_config
from ..seeds import seed_for
from ..storage import read_json

MAX_CELLS = 2000
# These say where a variant is measured; every other setting tells variants apart.
PLACES = ("env", "split", "seed", "replicate")
# How deep a setting's own value nests lists. One level more makes a list of alternatives.
LIST_DEPTHS: dict[tuple[str, ...], int] = {
    ("evaluation", "planners"): 1,
    **{("tasks", key): 2 for key in ("train", "ood", "further")},
}

Key = tuple[str, ...]


@dataclass(frozen=True)
class Cell:
    variant: str
    config: Config
    begun_as: str = ""

    @cached_property
    def name(self) -> str:
        """Of its folder. Cells with the same config are one run."""
        if self.begun_as:
            return self.begun_as
        config = self.config
        words = (
            "".join(c if c.isascii() and c.isalnum() else "_" for c in text) for text in (config.env, config.method)
        )
        return "-".join([*(word[:40] for word in words), f"seed{config.seed}", f"{seed_for(identity(config)):x}"[-8:]])


@dataclass(frozen=True)
class Study:
    title: str
    cells: list[Cell]


def find_study(path: Path) -> Path:
    """A file, or the name of a shipped study."""
    shipped = {file.stem: file for file in Path(str(files("metamodel.configs") / "studies")).glob("*.toml")}
    if not path.is_file() and str(path) not in shipped:
        raise MetamodelError(f"{path} is neither a file nor a shipped study ({', '.join(sorted(shipped))})")
    return path if path.is_file() else shipped[str(path)]


def read_study(path: Path, out: Path | None = None) -> Study:
    """A file of version 1, or a study that version 1 began in `out`, has that version's defaults."""
    table, begun = read_table(path), read_json(out / STUDY_FILE)["cells"] if out and (out / STUDY_FILE).exists() else []
    base = AS_VERSION_1 if is_of_version_1(path) or (begun and "policies" not in begun[0]) else {}
    title, blocks = table.pop("title", path.stem), table.pop("grid", {})
    blocks = blocks if isinstance(blocks, list) else [blocks]
    if not (blocks and all(isinstance(block, dict) for block in blocks)):
        raise MetamodelError(f"{path}: write each grid as a [[grid]] block of settings")
    names = [block.pop("name", "") for block in blocks]
    if not all(isinstance(text, str) for text in (title, *names)):
        raise MetamodelError(f"{path}: the title and each grid's name must be text in quotes")
    owns = [dict(_alternatives(block)) for block in blocks]
    grids = [dict(_alternatives(table)) | own for own in owns]
    if (size := sum(prod(map(len, grid.values())) for grid in grids)) > MAX_CELLS:
        raise MetamodelError(f"{path} asks for {size:,} runs, and a study takes up to {MAX_CELLS:,}; split it")

    cells: dict[tuple, Cell] = {}
    for name, own, grid in zip(names, owns, grids, strict=True):
        shown = [key for key, values in grid.items() if len(values) > 1 or (key in own and not name)]
        # Families and seeds change fastest: neighbours then share no stage, which one would have to wait for.
        keys = sorted(grid, key=lambda key: key[0] in PLACES)
        for values in product(*(grid[key] for key in keys)):
            chosen = dict(zip(keys, values, strict=True))
            config = _config(path, base, chosen)
            cell = Cell(_variant(name, config, {key: chosen[key] for key in shown}), config, _moved_run(config, out))
            if cells.setdefault((cell.variant, config.env, config.split, config.seed), cell) != cell:
                raise MetamodelError(f"{path}: two grids with other settings are both called {cell.variant!r}")
    return Study(title, list(cells.values()))


def _moved_run(config: Config, out: Path | None) -> str:
    """A run's name depends on where its data lay when it began. This is that name, if the data has moved since."""
    for path in out.glob("runs/*/config.toml") if out and config.data else ():
        stored = stored_config(path.parent)
        was = Path(stored.data)
        is_here = stored.data == config.data or (was.name == Path(config.data).name and not was.exists())
        if is_here and replace(stored, data=config.data, data_fingerprint="") == config:
            return path.parent.name
    return ""


def _alternatives(table: Table, prefix: Key = ()) -> Iterator[tuple[Key, list[Any]]]:
    for name, value in table.items():
        key = (*prefix, name)
        if isinstance(value, dict):
            yield from _alternatives(value, key)
        elif value == []:
            raise MetamodelError(f"{'.'.join(key)} is an empty list, which leaves nothing to run")
        else:
            yield key, value if _depth(value) > LIST_DEPTHS.get(key[:2], 0) else [value]


def _depth(value: Any) -> int:
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0


def _config(path: Path, base: Table, chosen: dict[Key, Any]) -> Config:
    tables = [base]
    for key, value in chosen.items():
        if key == ("data",) and isinstance(value, str) and value:
            value = str(path.parent / Path(value).expanduser())
        if key == ("replicate",):
            key, value = (), {"seed": value, "collect": {"seed": value}, "tasks": {"seed": value}}
        for name in reversed(key):
            value = {name: value}
        tables.append(value)
    try:
        if not (config := run_config(*tables)).env:
            raise MetamodelError("a study compares returns, so it needs an env as well as data")
    except MetamodelError as error:
        raise MetamodelError(f"{path}: {error}") from error
    return config


def _variant(name: str, config: Config, shown: dict[Key, Any]) -> str:
    method = config.method + (", model-free" if config.model_free else "")
    words = [name] * bool(name) + [method] * (not name or ("method",) in shown or ("model_free",) in shown)
    settings = {".".join(key): value for key, value in shown.items() if key[0] not in (*PLACES, "method", "model_free")}
    return ", ".join([*words, *(f"{key}={value}" for key, value in settings.items())])
