"""From a study file to its cells: one checked config each."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from ..config import Config
from ..config_files import Table, read_table, setting
from ..errors import MetamodelError
from ..migrations import is_same_cell
from ..report.study_cells import STUDY_FILE, read_study_file
from ..run.folder import IDENTITY, resumed, stored_config
from ..run.sources import run_config
from ..seeds import seed_for
from .inputs import inputs_digest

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
    asked: Table
    """What the study's file asks for, by `section.key`. Defaults are not in it, so a new one renames nothing.
    Under `inputs` is a digest of the user's own code and data, if any, so an edit to those does."""
    name: str
    """Of its folder. Cells that ask for the same are one run."""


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
    """Cells that were begun in `out` keep their runs."""
    table, begun = read_table(path), read_study_file(out)["cells"] if out and (out / STUDY_FILE).exists() else []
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
    digest = cache(inputs_digest)
    for name, own, grid in zip(names, owns, grids, strict=True):
        shown = [key for key, values in grid.items() if len(values) > 1 or (key in own and not name)]
        # Families and seeds change fastest: neighbours then share no stage, which one would have to wait for.
        keys = sorted(grid, key=lambda key: key[0] in PLACES)
        for values in product(*(grid[key] for key in keys)):
            chosen = dict(zip(keys, values, strict=True))
            config = _config(path, chosen)
            variant = _variant(name, config, {key: chosen[key] for key in shown})
            asked = _asked(config, chosen, digest)
            cell = Cell(variant, config, asked, _run_name(variant, config, asked, begun, out))
            if cells.setdefault((variant, config.env, config.split, config.seed), cell).config != config:
                raise MetamodelError(f"{path}: two grids with other settings are both called {cell.variant!r}")
    return Study(title, list(cells.values()))


def _asked(config: Config, chosen: dict[Key, Any], digest: Callable[..., str]) -> Table:
    """As JSON has it. Paths are as the file writes them, so that a project can move."""
    asked = {name: setting(config, name) for name in sorted({*IDENTITY, *config.asked})}
    if inputs := digest(config.env, config.method, config.data, config.start):
        asked["inputs"] = inputs
    return json.loads(json.dumps(asked | {name: chosen.get((name,), "") for name in ("data", "start")}))


def _run_name(variant: str, config: Config, asked: Table, begun: list[Table], out: Path | None) -> str:
    def could_resume(run: str) -> bool:
        return out is not None and _could_resume(out / "runs" / run, config)

    for cell in begun:
        if is_same_cell(cell, variant, asked, could_resume):
            return cell["run"]
    words = ("".join(c if c.isascii() and c.isalnum() else "_" for c in text) for text in (config.env, config.method))
    return "-".join([*(word[:40] for word in words), f"seed{config.seed}", f"{seed_for(asked):x}"[-8:]])


def _could_resume(folder: Path, config: Config) -> bool:
    """Wherever its data has moved to."""
    if not (folder / "config.toml").exists():
        return True
    stored = stored_config(folder)
    return replace(resumed(folder, config), data=stored.data, start=stored.start) == stored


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


def _config(path: Path, chosen: dict[Key, Any]) -> Config:
    tables = []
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
