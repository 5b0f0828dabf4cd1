"""The one place that knows older file formats. Each step takes what a file holds from one version to the next, in
memory, so every other module sees today's form alone.

To change a format: raise `FORMAT_VERSION`, add a step, and store what the last release writes in `tests/stored`.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from .errors import MetamodelError

FORMAT_VERSION = 3
RELEASE = "0.3.0"

Content = dict[str, Any]  # of a tensor file: its `tensors` and its `facts`


def checked_version(path: Path, version: object) -> int:
    if isinstance(version, bool) or not isinstance(version, int) or version < 1:
        raise MetamodelError(f"{path} is damaged: {version!r} is not a format version")
    if version > FORMAT_VERSION:
        raise MetamodelError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}: upgrade metamodel"
        )
    return version


def migrated(path: Path, kind: str, version: object, content: Content) -> Content:
    later = STEPS[checked_version(path, version) - 1 :]
    try:
        for steps in later:
            if kind in steps:
                steps[kind](content)
    except (KeyError, IndexError, TypeError, AttributeError, ValueError, RuntimeError) as error:
        raise MetamodelError(f"{path} is damaged: it is not {kind} of format version {version} ({error!r})") from error
    return content


# From version 1, release 0.1.0.


def _settings_1(settings: Content) -> None:
    """Every run trained its collector, and spent its budgets in full."""
    settings.setdefault("level_off", False)
    settings.setdefault("policy", {}).setdefault("rungs", 1)
    settings.setdefault("collect", {}).setdefault("policies", "trained")
    data, fingerprint = settings.get("data"), settings.get("data_fingerprint")
    if data and fingerprint is not None and (not fingerprint or Path(data, "behaviour.safetensors").exists()):
        settings["data_fingerprint"] = f"collected- {fingerprint}"  # no digest was taken of collected logs


def _model_1(file: Content) -> None:
    facts = file["facts"]
    _settings_1(facts["config"])
    if not facts["config"]["model_free"]:
        facts["band_scales"] = [file["tensors"]["world.interval_scale"].item()] * 20
        facts["familiar"].append(0.4)  # motor faults were not looked for
        facts["looseness"] = 0.0


def _results_1(results: Content) -> None:
    results["release"] = "0.1.0"
    for quality in results["model"].values():
        quality["context_errors"] = {}


def _study_1(study: Content) -> None:
    for result in study["results"].values():
        result["release"] = "0.1.0"


# From version 2, release 0.2.0.


def _settings_2(settings: Content) -> None:
    pass


def _model_2(file: Content) -> None:
    tensors, facts = file["tensors"], file["facts"]
    _settings_2(facts["config"])
    if not facts["config"]["model_free"]:
        tensors["world.band_scales"] = tensors["world.interval_scale"].new_tensor(facts.pop("band_scales"))
        facts["thresholds"] = facts.pop("familiar")


def _checkpoint_2(file: Content) -> None:
    tensors = {name.replace(".dual_trainee.", ".dual_adam."): tensor for name, tensor in file["tensors"].items()}
    if (scale := tensors.get("learner.world.interval_scale")) is not None:
        tensors["learner.world.band_scales"] = scale.repeat(20)
    file["tensors"] = tensors


def _results_2(results: Content) -> None:
    absent = {"ranges": {}, "angles": [], "obs_names": [], "predictions": {}, "seconds": {}, "warnings": []}
    for key, value in (absent | {"release": "0.2.0", "has_rewards": True}).items():
        results.setdefault(key, value)
    for scores in results["predictions"].values():
        scores.setdefault("warnings", [])


def _study_2(study: Content) -> None:
    """Of what the study's file had asked for, a cell recorded these settings alone."""
    for cell in study["cells"]:
        cell["asked"] = {
            key: cell[key] for key in ("env", "split", "method", "model_free", "quality", "preset", "seed")
        }
        cell["asked_in_full"] = False
    for result in study["results"].values():
        result.setdefault("release", "0.2.0")
        result.setdefault("commit", "")


STEPS: list[dict[str, Callable[[Content], None]]] = [
    {
        "settings": _settings_1,
        "a dataset": lambda manifest: _settings_1(manifest["config"]),
        "a model": _model_1,
        "results": _results_1,
        "a study": _study_1,
    },
    {
        "settings": _settings_2,
        "a model": _model_2,
        "a checkpoint": _checkpoint_2,
        "results": _results_2,
        "a study": _study_2,
    },
]
