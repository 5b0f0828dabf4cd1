"""Build a checked `Config` from TOML: defaults, then the family's file, the preset, the user's file and flags."""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, is_dataclass, replace
from difflib import get_close_matches
from functools import reduce
from importlib.resources import files
from numbers import Real
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

import tomli_w

from .config import BACKBONES, Config, check_planners
from .config_checks import checked
from .errors import MetamodelError
from .migrations import FORMAT_VERSION, migrated

Table = dict[str, Any]
Settings = TypeVar("Settings")
MODEL_FREE = {"model_free": True, "evaluation": {"planners": ["policy"]}}
POOLED = {
    "policy": {"imagined_share": 0},
    "adapt": dict.fromkeys(("fit", "correct", "mirror", "changes"), False) | {"dyna_updates": 0},
}
SHIPPED_LEARNER = {"batch": 256, "learning_rate": 3e-3}
# With no model to learn in, a model-free policy is held as tightly as suits the kind of its logs.
MODEL_FREE_POLICY: Table = {
    "trained": {"updates": 15_000, "best_share": 0.2, "learner": {"cloning": 10.0}},
    "shipped": {"updates": 8_000, "best_share": 0.1, "learner": SHIPPED_LEARNER | {"cloning": 300.0}},
    "random": {"updates": 8_000, "best_share": 0.1, "learner": SHIPPED_LEARNER | {"cloning": 1.0}},
}
MODEL_FREE_ENCODER = {
    "signed_reward": True,
    "updates": 4000,
    "rows_per_task": 24,
    "context_rows": 32,
    "learning_rate": 3e-3,
}
TRAINED: Table = {"collect": {"policies": "trained"}}
SAC_SETTINGS = {"steps_per_update", "start_entropy", "lookahead", "learner"}


def read_table(path: Path) -> Table:
    """A file with no `format_version` is taken to be written for this release."""
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeError as error:
        raise MetamodelError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except (OSError, ValueError) as error:
        raise MetamodelError(f"cannot read {path}: {error}") from error
    except RecursionError as error:
        raise MetamodelError(f"cannot read {path}: it is nested too deeply") from error
    return migrated(path, "settings", table.pop("format_version", FORMAT_VERSION), table)


def named_in(table: Table, settings: Any, prefix: str = "") -> Iterator[str]:
    """The settings that `table` gives, as `section.key`."""
    for key, value in table.items():
        if is_dataclass(section := getattr(settings, key)):
            yield from named_in(value, section, f"{prefix}{key}.")
        else:
            yield prefix + key


def setting(config: Any, name: str) -> Any:
    return reduce(getattr, name.split("."), config)


def with_setting(settings: Settings, name: str, value: Any) -> Settings:
    key, _, rest = name.partition(".")
    changed = with_setting(getattr(settings, key), rest, value) if rest else value
    return replace(settings, **{key: changed})  # type: ignore[type-var]


def assignments(texts: Sequence[str]) -> list[Table]:
    """One table for each `section.key=value`. A value that is not TOML is text."""
    tables = []
    for text in texts:
        keys, equals, value = text.partition("=")
        if not equals:
            raise MetamodelError(f"--set takes key=value, such as model.updates=2000, not {text!r}")
        try:
            nested = tomllib.loads(f"value = {value}")["value"]
        except (ValueError, RecursionError):
            nested = value
        for key in reversed(keys.split(".")):
            nested = {key.strip(): nested}
        tables.append(nested)
    return tables


def build_config(*tables: Table) -> Config:
    """Later tables win. A family's file has a table `when.CASE` for each of the cases below, and for each preset."""
    asked = overlay(Config(), *tables)
    asked = overlay(Config(model_free=asked.method in BACKBONES), *tables)
    family, preset = _shipped("families", asked.env), _shipped("presets", asked.preset)
    when, trains = family.pop("when", {}), _trains_collector(asked, tables)
    tables = (*tables, TRAINED) if trains else tables
    cases = {"trained": trains, "paper_split": asked.split == "paper", "model_free": asked.model_free}
    cases["learning"] = asked.evaluation.few_shot and not asked.model_free and asked.method != "pooled"
    held = MODEL_FREE_POLICY["random" if asked.quality == "random" else "trained" if trains else "shipped"]
    base = {"model": MODEL_FREE_ENCODER, "policy": held} if asked.model_free else {}
    config = overlay(Config(), base, family)
    config = overlay(config, MODEL_FREE if asked.model_free else {}, POOLED if asked.method == "pooled" else {})
    config = overlay(config, *(when.get(case, {}) for case, holds in cases.items() if holds))
    if preset.pop("only_lowers", False):
        preset = _lowering(preset, asdict(config))
    config = overlay(config, preset, when.get(asked.preset, {}), *tables)
    if config.method in BACKBONES and not config.model_free:
        raise MetamodelError(f"{config.method} has no critic to plan with, so it can only run model-free")
    if config.method == "pooled" and config.model_free:
        raise MetamodelError("pooled is the meta-model without its task vector, so it cannot run model-free")
    if config.model_free and config.model.history not in ("auto", 0):
        raise MetamodelError("model.history needs a model, and this run is model-free")
    if config.quality != "all" and (config.collect.checkpoints < 3 or not config.env):
        raise MetamodelError(
            "--quality cuts the collector's logs by checkpoint: it needs --env and 3 checkpoints or more"
        )
    check_planners(config, config.evaluation.planners)
    return config


def _trains_collector(asked: Config, tables: Sequence[Table]) -> bool:
    given = {key for table in tables for key in table.get("collect", {})}
    ships = f"{asked.env}-train.safetensors" in {
        file.name for file in (files("metamodel.configs") / "experts").iterdir()
    }
    if not ships or asked.tasks.train or asked.tasks.tied:
        return True
    return asked.collect.policies == "trained" if "policies" in given else bool(given & SAC_SETTINGS)


def overlay(settings: Settings, *tables: Table, prefix: str = "") -> Settings:
    """A copy of the dataclass `settings` with each table's values, checked, in place of its own."""
    hints = get_type_hints(type(settings), include_extras=True)
    for table in tables:
        changes = {}
        for key, value in table.items():
            if key not in hints:
                near = get_close_matches(key := str(key), hints, 1)
                advice = f"did you mean {prefix + near[0]}?" if near else f"choose from {', '.join(hints)}"
                raise MetamodelError(f"unknown setting {prefix + key!r}; {advice}")
            if not is_dataclass(hints[key]):
                changes[key] = checked(prefix + key, hints[key], value)
            elif isinstance(value, dict):
                changes[key] = overlay(getattr(settings, key), value, prefix=f"{prefix}{key}.")
            else:
                raise MetamodelError(f"{prefix + key} is a section of settings, not a value")
            if isinstance(changes[key], dict):
                changes[key] = getattr(settings, key) | changes[key]
        settings = replace(settings, **changes)  # type: ignore[type-var]
    return settings


def config_text(config: Config) -> str:
    return tomli_w.dumps({"format_version": FORMAT_VERSION, **asdict(config)})


def differences(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key in old | new:  # type: ignore[operator]
        before, after = old.get(key), new.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from differences(before, after, f"{prefix}{key}.")
        elif before != after:
            yield f"{prefix}{key} is {before!r} there and {after!r} here"


def _shipped(folder: str, name: str) -> Table:
    found = {file.name: file for file in (files("metamodel.configs") / folder).iterdir()}.get(f"{name}.toml")
    return tomllib.loads(found.read_text(encoding="utf-8")) if found else {}


def _lowering(table: Table, current: Table) -> Table:
    def lower(value: Any, now: Any) -> Any:
        if isinstance(value, dict):
            return _lowering(value, now)
        return min(value, now) if isinstance(now, Real) else value

    return {key: lower(value, current[key]) for key, value in table.items()}
