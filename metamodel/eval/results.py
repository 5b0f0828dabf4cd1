"""Assemble `results.json` from the records of each condition."""

from collections.abc import Mapping, Sequence
from statistics import fmean, median
from typing import Any

import numpy as np

from ..collect.dataset import Dataset
from ..envs.tasks import distance_from_training, merged
from ..eval.quality import HORIZONS
from ..meta_model import MetaModel
from ..methods.model_free import Trained
from ..migrations import RELEASE
from .protocol import conditions_of, hardest, task_set
from .representation import diagnose
from .trials import Record

Results = dict[str, Any]
TASK_FIELDS = ("coordinates", "novelty_score", "novelty_distance", "novelty_misfit", "error")
CONTEXTS = {
    "iid": "one episode by a random checkpoint of the task's own policy",
    "behavior_ood": "one episode by a random checkpoint of a random training task's policy",
    "task_ood": "one episode by a random checkpoint of a random training task's policy",
    "held_out": "one logged episode of the task",
    "few_shot": "none: the agent gathers its own",
}


def assemble(model: Trained, dataset: Dataset | None, records: Mapping[str, Sequence[Record]]) -> Results:
    config, with_context = model.config, {name: some for name, some in records.items() if name != "few_shot"}
    results: Results = {
        **{key: getattr(config, key) for key in ("env", "split", "method", "model_free", "quality", "seed", "preset")},
        "default_planner": model.default_planner,
        "release": RELEASE,
        "structure": None,
        "has_rewards": True,
        "obs_names": list(config.columns.obs),
        "ranges": {},
        "angles": [],
        "predictions": {},
        "seconds": {},
        "warnings": [],
        "rows": _rows(model, dataset, records) if dataset else [],
        "model": {},
        "tasks": {
            name: {key: [record[key] for record in some] for key in TASK_FIELDS if key in some[0]}
            for name, some in with_context.items()
        },
        "warning_auroc": None,
        "representation": diagnose(model, dataset, records) if dataset and config.method != "pooled" else None,
    }
    if isinstance(model, MetaModel):
        results["structure"] = model.world.structure._asdict()
        results["has_rewards"] = model.world.domain.has_rewards
        results["model"] = {name: _model_quality(some) for name, some in reversed(with_context.items())}
        results["tasks"]["train"] = {"coordinates": model.space.anchors.tolist()}
    if dataset:
        family, split = dataset.benchmark.family, dataset.benchmark.split
        for name, fields in results["tasks"].items():
            tasks = dataset.benchmark.tasks[task_set(name)]
            fields["parameters"] = {key: values.round(5).tolist() for key, values in family.unpack(tasks).items()}
            fields["distance"] = distance_from_training(family, split, tasks).tolist()
        results["ranges"] = {"train": dict(split.train), "ood": {}} | {
            name: merged(boxes) for name, boxes in split.test_ranges.items()
        }
        results["obs_names"] = list(config.columns.obs or family.obs_names)
        results["angles"] = [name for name, parameter in family.parameters.items() if parameter.angle]
    if "task_ood" in results["model"]:
        # Against `behavior_ood`, whose contexts come from the same policies: only the tasks differ.
        scores = (results["tasks"][name]["novelty_score"] for name in ("task_ood", "behavior_ood"))
        results["warning_auroc"] = auroc(*scores)
    return results


def controls(returns: Sequence[float], oracle: Sequence[float], records: Sequence[Record]) -> dict[str, Any]:
    """What the context was worth, from the same agent's returns in the same tasks without it."""
    if "no_context_return" not in records[0]:
        return {}
    without = np.array([record["no_context_return"] for record in records])
    (gain, gain_se), gap = paired_difference(np.array(returns), without), clear_lead(oracle, without.tolist())
    return {
        "no_context_return": fmean(without),
        "wrong_context_return": fmean(record["wrong_context_return"] for record in records),
        "context_gain": gain,
        "context_gain_se": gain_se,
        "gap_closed": gain / gap if gap else None,
    }


def clear_lead(oracle: Sequence[float], other: Sequence[float]) -> float | None:
    """The oracle's mean lead over tasks, if that is above two standard errors. A smaller one is no unit for a score."""
    lead, error = paired_difference(np.array(oracle), np.array(other))
    return lead if lead > 2 * error else None


def paired_difference(ours: np.ndarray, theirs: np.ndarray) -> tuple[float, float]:
    """The mean over tasks, and its standard error."""
    return float((ours - theirs).mean()), float((ours - theirs).std(ddof=len(ours) > 1) / len(ours) ** 0.5)


def auroc(positives: Sequence[float], negatives: Sequence[float]) -> float:
    """The chance that a positive scores above a negative, ties counting half."""
    return float((np.sign(np.subtract.outer(positives, negatives)).mean() + 1) / 2)


def merge_rows(old: Results, new: Results) -> Results:
    """`new`, with the rows of `old` that it does not replace. Of two learning curves, the longer one stays whole."""
    curves = ([row for row in each["rows"] if row["condition"].startswith("few_shot")] for each in (new, old))
    others = (row for row in (*old["rows"], *new["rows"]) if not row["condition"].startswith("few_shot"))
    rows = {(row["condition"], row["planner"]): row for row in (*others, *max(curves, key=len))}
    return new | {key: old[key] for key in ("predictions", "seconds", "warnings")} | {"rows": list(rows.values())}


def _rows(model: Trained, dataset: Dataset, records: Mapping[str, Sequence[Record]]) -> list[dict]:
    config = model.config
    references = {name: dataset.policies(name) for name in dataset.test_sets}

    def row(
        condition: str, tasks_of: str, planner: str, returns: list[float], real_steps: list[int], promised: list
    ) -> dict:
        of_all = [references[task_set(tasks_of)][key].tolist() for key in ("oracle", "random")]
        oracle, random = (each[: len(returns)] for each in of_all)
        span = clear_lead(oracle, random) if clear_lead(*of_all) else None
        worth = controls(returns, oracle, records[tasks_of][: len(returns)]) if planner == model.default_planner else {}
        if worth and not span:
            worth["gap_closed"] = None
        return {
            "env": config.env,
            "method": config.method,
            "seed": config.seed,
            "condition": condition,
            "planner": planner,
            "default": planner == model.default_planner,
            "return": fmean(returns),
            "promised_return": None if None in promised or planner == "mpc" else fmean(promised),
            "oracle_return": fmean(oracle),
            "random_return": fmean(random),
            "normalised_score": (fmean(returns) - fmean(random)) / span if span else None,
            "real_steps": fmean(real_steps),
            "context": next(text for name, text in CONTEXTS.items() if condition.startswith(name)),
            "tasks": tasks_of,
            "task_returns": returns,
            "task_oracle_returns": oracle,
            "task_random_returns": random,
        } | worth

    conditions = conditions_of(dataset)
    rows = [
        row(
            name,
            name,
            planner,
            [r["returns"][planner] for r in records[name]],
            [r["context_steps"] for r in records[name]],
            [r.get("promised_return") for r in records[name]],
        )
        for name in conditions
        for planner in records[name][0]["returns"]
    ]
    played = records.get("few_shot", [])
    for before in range(len(played[0]["returns"]) if played else 0):
        returns, steps = [r["returns"][before] for r in played], [sum(r["lengths"][:before]) for r in played]
        promised = [r["promised"][before] for r in played]
        rows.append(row(f"few_shot_{before}", hardest(conditions), model.default_planner, returns, steps, promised))
    return rows


def _model_quality(records: Sequence[Record]) -> dict[str, Any]:
    def mean(values: list[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return fmean(known) if known else None

    curves = [record["context_errors"] for record in records if record["context_errors"]]
    medians = [record["median_error"] for record in records]
    typical = sorted(records, key=lambda record: record["error"])[len(records) // 2]
    return {
        **{key: mean([record[key] for record in records]) for key in ("error", "wrong_context_error", "coverage_90")},
        "median_error": None if None in medians else median(medians),
        "multi_step_errors": {
            str(horizon): mean([record["multi_step_errors"][index] for record in records])
            for index, horizon in enumerate(HORIZONS)
        },
        # At the lengths that all of these tasks' contexts reach, so that each mean is over the same tasks.
        "context_errors": {length: fmean(curve[length] for curve in curves) for length in min(curves, key=len)},
        "rollout": {key: np.round(path, 4).tolist() for key, path in typical["rollout"].items()},
    }
