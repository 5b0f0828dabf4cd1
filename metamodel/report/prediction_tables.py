"""How well a model predicted some logs, beside the baselines, as tables."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .tables import Sheet

Scores = Mapping[str, Any]
PREDICTORS = {
    "model": "model",
    "no_change": "nothing changes",
    "linear": "linear",
    "linear_ridge": "linear + ridge",
    "arx": "ARX",
}
LISTED_TASKS = 8  # more are pooled


def title(name: str) -> str:
    return "the held-out logs" if name == "held_out" else name


def predictors(scores: Scores) -> dict[str, str]:
    """Those that were scored."""
    scored = next(iter(scores["tasks"].values()))["rms"][str(scores["horizon"])]
    return {key: name for key, name in PREDICTORS.items() if key in scored}


def prediction_sheets(predictions: Mapping[str, Scores]) -> list[Sheet]:
    return [sheet(name, scores) for name, scores in predictions.items() for sheet in (column_sheet, horizon_sheet)]


def column_sheet(name: str, scores: Scores) -> Sheet:
    horizon, rows = str(scores["horizon"]), []
    for task, some in _groups(scores).items():
        errors, coverage = _pooled(some, horizon)
        for column, header in enumerate(scores["columns"]):
            rows.append([task, header, *_cells({key: each[column] for key, each in errors.items()}, coverage[column])])
    note = (
        "Root mean squared error in each column's own units (* is least), under the logged actions. The context is a "
        "task's first, third, fifth... episode, and the others are predicted. Linear: one linear model of the "
        "training tasks. Ridge: with a ridge fit to the context. ARX: a linear model of the model's own past steps, "
        "fitted to the context with the training tasks' own as its prior."
    )
    headers = ["task", "column", *predictors(scores).values(), "in 90% band"]
    return Sheet(f"Predicting {title(name)}, {_steps(horizon)} ahead", headers, 2, rows, f"{verdict(scores)} {note}")


def horizon_sheet(name: str, scores: Scores) -> Sheet:
    rows = []
    for task, some in _groups(scores).items():
        for horizon in max((own["rms"] for own in some), key=len):
            errors, coverage = _pooled(some, horizon)
            overall = {key: relative(scores, each) for key, each in errors.items()}
            rows.append([task, _steps(horizon), *_cells(overall, coverage.mean())])
    note = "All columns together: the root mean square of their errors, each over its spread in the training logs."
    headers = ["task", "ahead", *predictors(scores).values(), "in 90% band"]
    return Sheet(f"Predicting {title(name)}, by horizon", headers, 2, rows, note)


def verdict(scores: Scores) -> str:
    """Where a baseline wins, over all columns together and in single ones."""
    horizon, said = str(scores["horizon"]), []
    for task, some in _groups(scores).items():
        errors, _ = _pooled(some, horizon)
        overall = {key: relative(scores, each) for key, each in errors.items()}
        best = _best(overall)
        lost = [x for i, x in enumerate(scores["columns"]) if _best({k: e[i] for k, e in errors.items()}) != "model"]
        if best != "model":
            share = overall[best] / overall["model"]
            said.append(f'On {task}, the baseline "{PREDICTORS[best]}" beats the model, with {share:.1%} of its error.')
        elif lost:
            said.append(f"On {task}, the model is best overall, but a baseline beats it in {', '.join(lost)}.")
        else:
            said.append(f"On {task}, no baseline beats the model.")
    tasks = scores["tasks"]
    remarks = {
        "The model was trained on these very logs of {}, so they are no test of it.": lambda own: own["trained_on"],
        "Unlike the training tasks, by the model's own warning: {}.": lambda own: own["novelty_score"] > 1,
    }
    for remark, holds in remarks.items():
        if names := [task for task, own in tasks.items() if holds(own)]:
            said.append(remark.format(", ".join(names) if len(names) <= LISTED_TASKS else f"{len(names)} tasks"))
    return " ".join(said)


def relative(scores: Scores, errors: Sequence[float] | np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(np.divide(errors, scores["spread"])))))


def _groups(scores: Scores) -> dict[str, list[Scores]]:
    tasks = scores["tasks"]
    if len(tasks) > LISTED_TASKS:
        return {f"all {len(tasks)} tasks": list(tasks.values())}
    return {name: [own] for name, own in tasks.items()}


def _pooled(tasks: Sequence[Scores], horizon: str) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Each predictor's errors and the model's coverage, by column."""
    tasks = [own for own in tasks if horizon in own["rms"]]
    errors = {
        key: np.sqrt(np.square([own["rms"][horizon][key] for own in tasks]).mean(0)) for key in tasks[0]["rms"][horizon]
    }
    return errors, np.mean([own["coverage_90"][horizon] for own in tasks], axis=0)


def _best(errors: Mapping[str, float]) -> str:
    return min(errors, key=errors.__getitem__)


def _cells(errors: Mapping[str, float], coverage: float) -> list[str]:
    marks = {key: "*" if key == _best(errors) else "" for key in PREDICTORS if key in errors}
    return [*(f"{mark}{errors[key]:.3g}" for key, mark in marks.items()), f"{coverage:.0%}"]


def _steps(horizon: str) -> str:
    return f"{horizon} step{'s' * (horizon != '1')}"
