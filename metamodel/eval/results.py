"""Assemble `results.json` from the records of each condition."""

from collections.abc import Mapping, Sequence
from itertools import chain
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
REFERENCES = ("oracle", "random")
CONTEXTS = {
    "iid": "one episode by a random checkpoint of the task's own policy",
    "behavior_ood": "one episode by a random checkpoint of a random training task's policy",
    "task_ood": "one episode by a random checkpoint of a random training task's policy",
    "held_out": "one logged episode of the task",
    "few_shot": "none: the agent gathers its own",
}


def assemble(model: Trained, dataset: Dataset | None, records: Mapping[str, Sequence[Record]]) -> Results:
    """A task that failed is None in each list over tasks, and is left out of each mean."""
    config, done = model.config, {name: _done(some) for name, some in records.items() if name != "few_shot"}
    with_context, is_whole = (
        {name: some for name, some in done.items() if some},
        all(done[x] == records[x] for x in done),
    )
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
        "rows": rows_of(model, dataset, records, model.default_planner) if dataset else [],
        "model": {},
        "tasks": {
            name: {key: [record.get(key) for record in records[name]] for key in TASK_FIELDS if key in some[0]}
            for name, some in with_context.items()
        },
        "warning_auroc": None,
        "representation": None,
    }
    if dataset and config.method != "pooled" and is_whole:
        results["representation"] = diagnose(model, dataset, records)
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
    if {"task_ood", "behavior_ood"} <= results["model"].keys():
        # Against `behavior_ood`, whose contexts come from the same policies: only the tasks differ.
        scores = ([record["novelty_score"] for record in done[name]] for name in ("task_ood", "behavior_ood"))
        results["warning_auroc"] = auroc(*scores)
    return results


def controls(returns: Sequence[float], oracle: Sequence[float] | None, records: Sequence[Record]) -> dict[str, Any]:
    """What the context was worth, from the same agent's returns in the same tasks without it."""
    without = np.array([record["no_context_return"] for record in records])
    (gain, gain_se), gap = (
        paired_difference(np.array(returns), without),
        clear_lead(oracle, without.tolist()) if oracle else None,
    )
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
    """`new`, with the rows of `old` that it does not replace. A planner's longer learning curve stays whole."""

    def curve(results: Results, planner: str) -> list[dict]:
        return [row for row in results["rows"] if row["condition"].startswith("few_shot") and row["planner"] == planner]

    every = [*old["rows"], *new["rows"]]
    given = {(row["condition"], row["planner"]): row for row in every if not row["condition"].startswith("few_shot")}
    curves = (max(curve(new, name), curve(old, name), key=len) for name in dict.fromkeys(x["planner"] for x in every))
    rows = [*given.values(), *chain.from_iterable(curves)]
    return new | {key: old[key] for key in ("predictions", "seconds", "warnings")} | {"rows": rows}


def rows_of(model: Trained, dataset: Dataset, records: Mapping[str, Sequence[Record]], main: str) -> list[dict]:
    """One for each condition and planner. `main` is the planner that played the controls and the learning curve."""
    config, conditions = model.config, conditions_of(dataset)
    references = {name: dataset.policies(name) for name in dataset.oracle_sets}

    def row(condition: str, tasks_of: str, planner: str, scores: list[tuple | None]) -> dict:
        """`scores` has each task's return, real steps and promise."""
        kept = [place for place, score in enumerate(scores) if score]
        returns, real_steps, promised = zip(*filter(None, scores), strict=True)
        of_all = [
            references[task_set(tasks_of)][key].tolist() for key in REFERENCES if task_set(tasks_of) in references
        ]
        oracle, random = [[each[place] for place in kept] for each in of_all] or (None, None)
        span = clear_lead(oracle, random) if oracle and random and clear_lead(*of_all) else None
        others = [records[tasks_of][place] for place in kept]
        has_controls = planner == main and all("no_context_return" in record for record in others)
        worth = controls(returns, oracle if span else None, others) if has_controls else {}
        return {
            "env": config.env,
            "method": config.method,
            "seed": config.seed,
            "condition": condition,
            "planner": planner,
            "default": planner == model.default_planner,
            "return": fmean(returns),
            "promised_return": None if None in promised or planner == "mpc" else fmean(promised),
            "oracle_return": oracle and fmean(oracle),
            "random_return": random and fmean(random),
            "normalised_score": (fmean(returns) - fmean(random)) / span if span and random else None,
            "real_steps": fmean(real_steps),
            "context": next(text for name, text in CONTEXTS.items() if condition.startswith(name)),
            "tasks": tasks_of,
            "task_returns": [score and score[0] for score in scores],
            "task_oracle_returns": of_all[0][: len(scores)] if of_all else None,
            "task_random_returns": of_all[1][: len(scores)] if of_all else None,
        } | worth

    def given(record: Record, planner: str) -> tuple | None:
        if "failure" in record:
            return None
        return record["returns"][planner], record["context_steps"], record.get("promised_return")

    def after(record: Record, episodes: int) -> tuple | None:
        if "failure" in record:
            return None
        return record["returns"][episodes], sum(record["lengths"][:episodes]), record["promised"][episodes]

    rows = [
        row(name, name, planner, [given(record, planner) for record in records[name]])
        for name in conditions
        for first in _done(records[name])[:1]
        for planner in first["returns"]
    ]
    played = records.get("few_shot", [])
    return rows + [
        row(f"few_shot_{episodes}", hardest(conditions), main, [after(record, episodes) for record in played])
        for first in _done(played)[:1]
        for episodes in range(len(first["returns"]))
    ]


def _done(records: Sequence[Record]) -> list[Record]:
    return [record for record in records if "failure" not in record]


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
        "context_errors": {
            length: fmean(curve[length] for curve in curves) for length in min(curves, key=len, default=())
        },
        "rollout": {key: np.round(path, 4).tolist() for key, path in typical["rollout"].items()},
    }
