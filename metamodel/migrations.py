"""The one place that knows older file formats. Each step takes what a file holds from one version to the next, in
memory, so every other module sees today's form alone.

To change a format: raise `FORMAT_VERSION`, add a step, and store what the last release writes in `tests/stored`.
"""

from collections.abc import Callable
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from .errors import MetamodelError

FORMAT_VERSION = 4
RELEASE = "0.4.0"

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


def old_checksum(header: Content) -> int | None:
    """Release 0.3.0 and those before it summed a file's tensors alone, and stored that under this key."""
    return header.get("checksum")


def is_same_cell(cell: Content, variant: str, asked: Content, could_resume: Callable[[str], bool]) -> bool:
    """Whether a study's stored cell is the one that is `asked` for now. No step can fill in what earlier releases left
    unrecorded, as only the study's file has it: the digest of its inputs, and before version 3 most of its settings."""
    recorded = cell["asked"]
    if cell.get("asked_in_full", True):
        return {key: asked[key] for key in asked.keys() & {"inputs"}} | recorded == asked
    is_alike = cell["variant"] == variant and all(asked.get(key) == recorded[key] for key in recorded)
    return is_alike and could_resume(cell["run"])


# From version 1, release 0.1.0.


def _settings_1(settings: Content) -> None:
    """Every run trained its collector, and spent its budgets in full."""
    settings.setdefault("level_off", False)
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


def _results_1(results: Content) -> None:
    results["release"] = "0.1.0"
    for quality in results["model"].values():
        quality["context_errors"] = {}


def _study_1(study: Content) -> None:
    for result in study["results"].values():
        result["release"] = "0.1.0"


# From version 2, release 0.2.0.


GONE_2 = {
    "policy": ("rungs", "first_cloning", "rollout_share", "horizon", "penalty"),
    "adapt": ("dyna_cloning", "rollout_share", "horizon", "penalty"),
}


def _settings_2(settings: Content) -> None:
    """SAC learned the policy, in updates that cost a small part of today's."""
    if "data_fingerprint" in settings:  # a run's, and not a file that a user wrote
        settings.setdefault("model", {}).update(history=0, refine=False)
    for section, keys in GONE_2.items():
        for key in keys:
            settings.get(section, {}).pop(key, None)
    policy, adapt, imagination = settings.get("policy", {}), settings.get("adapt", {}), {}
    if adapt.get("dyna_updates") in (750, 1500):  # the defaults
        del adapt["dyna_updates"]
    if "updates" in policy:
        imagination["updates"] = policy["updates"] // 12
    if "discount" in policy.get("learner", {}):  # its critic's
        imagination["discount"] = policy["learner"]["discount"]
    if imagination:
        settings["imagination"] = imagination


def _told_of_motors(net: Content, prefix: str, width: int, state: int, actions: int) -> None:
    """Gives an actor-critic an input for each motor's strength, after the `state` that it had, with no weight."""
    for name, count, inputs in (("actor", 1, state), ("critics", 2, state + actions)):
        flat = net[f"{prefix}{name}.flat"]
        first = flat[: count * inputs * width].view(count, inputs, width)
        wider = first.new_zeros(count, inputs + actions, width)
        wider[:, :state], wider[:, state + actions :] = first[:, :state], first[:, state:]
        whole = flat.new_empty(len(flat) + count * actions * width)
        whole[: wider.numel()], whole[wider.numel() :] = wider.flatten(), flat[first.numel() :]
        net[f"{prefix}{name}.flat"] = whole


def _unclamped(tensors: Content) -> Content:
    """Predictions were kept near the logs' range."""
    return {
        name: tensor for name, tensor in tensors.items() if not name.endswith(("domain.obs_low", "domain.obs_high"))
    }


def _model_2(file: Content) -> None:
    file["tensors"] = tensors = _unclamped(file["tensors"])
    facts = file["facts"]
    _settings_2(facts["config"])
    if facts["config"]["model_free"]:
        return
    tensors["world.band_scales"] = tensors["world.interval_scale"].new_tensor(facts.pop("band_scales"))
    tensors["space.nominal"] = 0 * tensors["space.anchors"][0]
    state = len(tensors["policy.obs_scaler.mean"]) + len(tensors["space.nominal"])
    width, actions = facts["config"]["policy"]["learner"]["width"], len(tensors["policy.action_scaler.mean"])
    _told_of_motors(tensors, "policy.", width, state, actions)
    facts |= {"thresholds": facts.pop("familiar"), "critics": 2, "flattery": 1.0, "history": 0, "time_step": 0.0}
    facts["obs_names"] = facts["config"].get("columns", {}).get("obs", [])


def _checkpoint_2(file: Content) -> None:
    tensors = {
        name.replace(".dual_trainee.", ".dual_adam."): tensor for name, tensor in _unclamped(file["tensors"]).items()
    }
    if (scale := tensors.get("learner.world.interval_scale")) is not None:
        tensors["learner.world.band_scales"] = scale.repeat(20)
    if "learner.net.actor.flat" in tensors and "history" in file["facts"]:
        # SAC's, in the stage that now clones. It is of no use to that, so the stage begins again.
        tensors, file["facts"] = {}, {}
    file["tensors"] = tensors


def _metrics_2(entry: Content) -> None:
    entry["stage"] = "imagination" if entry["stage"] == "policy" else entry["stage"]


def _results_2(results: Content) -> None:
    absent: Content = {"ranges": {}, "angles": [], "obs_names": [], "predictions": {}, "seconds": {}, "warnings": []}
    for key, value in (absent | {"release": "0.2.0", "has_rewards": True}).items():
        results.setdefault(key, value)
    for row in results["rows"]:
        row["promised_return"] = None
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
        for row in result["rows"]:
            row["promised_return"] = None


# From version 3, release 0.3.0.


def _settings_3(settings: Content) -> None:
    """Marks the parts that a fingerprint may lack: the digest of collected logs, and that of the user's modules.
    Only a model with history had a skip connection, and all members shared one z."""
    if fingerprint := settings.get("data_fingerprint"):
        has_modules = ":" in settings.get("env", "") + settings.get("method", "")
        lacks_modules = has_modules and len(fingerprint.rpartition(" ")[2]) in (0, 16)
        settings["data_fingerprint"] = fingerprint.replace("collected- ", "collected-* ") + "*" * lacks_modules
    if "data_fingerprint" in settings:  # a run's, and not a file that a user wrote
        settings.setdefault("model", {}).setdefault("skip", False)
        settings.setdefault("adapt", {}).setdefault("doubt", 0.0)
    for key in ("rollback", "caution"):
        settings.get("adapt", {}).pop(key, None)
    for section in ("mpc", "guided"):
        settings.get(section, {}).pop("penalty", None)


def _model_3(file: Content) -> None:
    """The clone was stored only where it had earned more, as the policy for familiar tasks. Every row of the memory
    had its `next_obs`."""
    facts = file["facts"]
    _settings_3(facts["config"])
    if facts["config"]["model_free"]:
        return
    file["tensors"] = tensors = {name.replace("familiar_policy.", "clone."): x for name, x in file["tensors"].items()}
    tensors["memory.breaks"] = tensors["memory.offsets"].new_tensor(range(len(tensors["memory.obs"])))
    if "clone.actor.flat" not in tensors and facts["flattery"] == 1:  # the policy is no clone, but stands in for one
        tensors |= {f"clone.{name[7:]}": x for name, x in tensors.items() if name.startswith("policy.")}
        facts["clone_leads"] = False
    facts |= {"radius": 2.5, "clone_leads": facts.get("clone_leads", True)}


def _agent_3(file: Content) -> None:
    """Its residual is fitted again, its motor map was in the actions' own units, and its goals had the latest last."""
    _model_3(file)
    tensors, facts = file["tensors"], file["facts"]

    def stored(name: str) -> Content | None:
        return {"tensor": name} if name in tensors else None

    def section(prefix: str) -> Content:
        return {name.removeprefix(prefix): stored(name) for name in tensors if name.startswith(prefix)}

    half_range = tensors["world.domain.action.std"]
    tensors["estimate.motors"] = tensors["estimate.motors"] * half_range[:, None] / half_range
    estimate = {name: facts["estimate"][name] for name in ("symmetry", "rows", "explained")} | section("estimate.")
    novelty = dict(zip(("score", "distance", "misfit"), facts["estimate"]["novelty"], strict=True))
    estimate |= {"residual": None, "novelty": novelty}
    symmetries = len(tensors["world.domain.obs_maps"]) if facts["config"]["adapt"]["mirror"] else 1
    tracker = {"experience": section("experience."), "dropped": 0, "estimate": estimate, "fresh": estimate}
    tracker["views"] = [estimate | {"symmetry": symmetry} for symmetry in range(symmetries)]
    tracker["stretches"] = [{"start": 0, "estimate": None}]

    best, has_learned = facts["best"], facts["rounds"] > 0
    steps = len(tensors["best.rewards"]) if best else 1
    trials = {
        "learned": [section(f"policies.{place}.") for place in range(2, facts["policies"])],
        "playing": facts["controller"][0] if has_learned else None,
        "newest": facts["candidate"] if has_learned else None,
        "best": best and best[0],
        "best_reward": tensors["best.rewards"].mean().item() if best else 0.0,
        "promised": facts["promised"] and facts["promised"] / steps,
        "steps": steps,
        "rounds": facts["rounds"],
        "learned_for": stored("taught.sample") and {name: stored(f"taught.{name}") for name in ("sample", "goal")},
    }
    if "steering.goals" in tensors:
        tensors["steering.goals"] = tensors["steering.goals"].flip(0)
    recent = {name: stored(f"steering.{name}") for name in ("state", "action", "trail")}
    recent |= {name: tensors[f"steering.{name}"].item() for name in ("steps", "is_open")}
    pilot = {name: stored(f"steering.{name}") for name in ("goals", "exogenous")}
    pilot["caution"] = {"margins": stored("steering.margins"), "reserve": 0.15}
    facts["agent"] = {name: facts[name] for name in ("planner", "seed", "has_own_reward", "limits")} | {
        "world": section("world."),
        "usual": 0.0,
        "radius": facts["radius"],
        "counts": {name: facts["counts"][name] for name in ("seen", "learned_at", "changes", "has_warned")},
        "tracker": tracker,
        "trials": trials,
        "planned_with": estimate,
        "pilot": pilot | {"recent": recent, "searches": {}},
    }


def _checkpoint_3(file: Content) -> None:
    """Those of an evaluation or a verdict hold lists of records, one a task. A policy that was learning in the model
    had other rules of trust, so that stage begins again."""
    if "learner.0.net.actor.flat" in file["tensors"] and "imagined_reward" in file["facts"]["history"][-1]:
        file["tensors"], file["facts"] = {}, {}
    if (errors := file["facts"]) and all(map(str.isdigit, errors)):  # of each history, of which it chose one so
        needed = min(int(length) for length, error in errors.items() if error <= 1.1 * min(errors.values()) + 0.03)
        file["facts"] = {"errors": errors, "chosen": 2 * needed if needed < 8 else 3 * needed // 2}
        return
    for records in file["facts"].get("records", file["facts"]).values():
        for record in records if isinstance(records, list) else ():
            if isinstance(record, dict) and "coverage_90" in record:
                record["median_error"] = None


def _results_3(results: Content) -> None:
    """Any lead of the oracle over random actions gave a score, however small it was."""
    for quality in results["model"].values():
        quality["median_error"] = None
    for row in results["rows"]:
        leads = [a - b for a, b in zip(row["task_oracle_returns"], row["task_random_returns"], strict=True)]
        if len(leads) > 1 and fmean(leads) <= 2 * stdev(leads) / len(leads) ** 0.5:
            row |= dict.fromkeys(row.keys() & {"normalised_score", "gap_closed"})


def _study_3(study: Content) -> None:
    for result in study["results"].values():
        result["measures"]["median_error"] = None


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
        "metrics": _metrics_2,
        "results": _results_2,
        "a study": _study_2,
    },
    {
        "settings": _settings_3,
        "a dataset": lambda manifest: _settings_3(manifest["config"]),
        "a model": _model_3,
        "an agent": _agent_3,
        "a checkpoint": _checkpoint_3,
        "results": _results_3,
        "a study": _study_3,
    },
]
