"""A run's results as tables of text, for the terminal and the page alike."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

CONTROLS = ("no_context_return", "wrong_context_return", "context_gain", "context_gain_se", "gap_closed")
CONTROLS_NOTE = (
    "The same agent in the same tasks and from the same starts, given no context or another task's. Gain: return "
    "less the return with no context. Gap closed: the gain over what the oracle would gain, where that is measurable."
)


class Sheet(NamedTuple):
    title: str
    headers: list[str]
    text_columns: int
    """The leading columns that hold words; the rest hold numbers."""
    rows: list[list[str]]
    note: str


def returns_sheet(results: Mapping[str, Any]) -> Sheet:
    rows = [
        [
            row["condition"],
            row["planner"] + " *" * row["default"],
            str(played(row)),
            *(number(row[key], ".1f") for key in ("return", "promised_return", "oracle_return", "random_return")),
            number(row["normalised_score"], ".2f"),
            number(row["real_steps"], ".0f"),
        ]
        for row in results["rows"]
    ]
    note = f"{unsolved_note(results['rows'])} * the default planner. Score = (return - random) / (oracle - random)."
    note += " Each row's figures are means over its own tasks, so compare rows with as many."
    note += " Promised: what the model expected of the policy, which is far more where that exploits its errors."
    note += " Real steps: taken in the task beforehand."
    if bare := dict.fromkeys(row["condition"] for row in results["rows"] if row["oracle_return"] is None):
        note += f" No oracle was trained for the tasks of {', '.join(bare)}, so those have no score."
    if any(None in row["task_returns"] for row in results["rows"]):
        note += " Tasks that failed are left out; log.txt names them."
    if few_shot := [row for row in results["rows"] if row["condition"].startswith("few_shot")]:
        note += f" few_shot_K: the first {len(few_shot[0]['task_returns'])} of the {few_shot[0]['tasks']} tasks,"
        note += " with no context given, after K episodes of its own."
    if rows and not any(row["condition"].startswith("task_ood") for row in results["rows"]):
        note += " This split has no OOD tasks."
    headers = ["condition", "planner", "tasks", "return", "promised", "oracle", "random", "score", "real steps"]
    return Sheet(f"Returns: {results['env']}, seed {results['seed']}", headers, 2, rows, note.lstrip())


def played(row: Mapping[str, Any]) -> int:
    """How many of its tasks did not fail."""
    return sum(earned is not None for earned in row["task_returns"])


def unsolved_note(rows: Iterable[Mapping[str, Any]]) -> str:
    """Why some of these rows have no score; empty if all have one."""
    unscored = (row for row in rows if row["normalised_score"] is None and row["oracle_return"] is not None)
    if names := dict.fromkeys(row["condition"] for row in unscored):
        return (
            f"No score in {', '.join(names)}: the oracle is not measurably better than random actions there, "
            "so the collector did not solve the task."
        )
    return ""


def controls_sheet(results: Mapping[str, Any]) -> Sheet:
    given = [row for row in results["rows"] if "context_gain" in row and not row["condition"].startswith("few_shot")]
    is_shared = any(not row["default"] for row in given)  # with a user's agent
    titles = [row["condition"] + f" ({row['planner']})" * is_shared for row in given]
    rows = [
        [
            title,
            *(number(row[key], ".1f") for key in ("return", "no_context_return", "wrong_context_return")),
            f"{row['context_gain']:.1f} ± {row['context_gain_se']:.1f}",
            number(row["gap_closed"], ".2f"),
        ]
        for title, row in zip(titles, given, strict=True)
    ]
    verdicts = {
        x: verdict(row["context_gain"], 2 * row["context_gain_se"]) for x, row in zip(titles, given, strict=True)
    }
    said = [
        f"In {', '.join(names)}, the context {effect}."
        for effect in dict.fromkeys(verdicts.values())
        if (names := [name for name in verdicts if verdicts[name] == effect])
    ]
    note = f"{' '.join(said)} {CONTROLS_NOTE} ± is one standard error over tasks, and a gain counts beyond two."
    headers = ["condition", "return", "no context", "wrong context", "gain", "gap closed"]
    return Sheet("What the context was worth", headers, 1, rows, note)


def verdict(gain: float, margin: float) -> str:
    return "made no measurable difference" if abs(gain) <= margin else "helped" if gain > 0 else "did harm"


def model_sheet(results: Mapping[str, Any]) -> Sheet:
    rows = [
        [
            condition,
            *(number(quality[key], ".3g") for key in ("error", "median_error", "wrong_context_error")),
            *(number(quality["multi_step_errors"][horizon], ".3g") for horizon in ("5", "20")),
            number(quality["coverage_90"], ".1%"),
        ]
        for condition, quality in results["model"].items()
    ]
    predicted = "the observation's change" + " and the reward" * results["has_rewards"]
    note = (
        f"Mean squared errors on an episode other than the context. One step: of {predicted}, where predicting "
        "the average scores about 1. Median: of a single step, which a few wild steps cannot move as they do the mean. "
        "More steps: of the observation, over its variance."
    )
    if results["warning_auroc"] is not None:
        note += f" The warning tells OOD from in-range tasks with AUROC {results['warning_auroc']:.2f}."
    headers = ["condition", "1 step", "median", "wrong context", "5 steps", "20 steps", "in 90% interval"]
    return Sheet("Model", headers, 1, rows, note)


def representation_sheet(results: Mapping[str, Any]) -> Sheet:
    found, rows = results["representation"], []
    if found:
        rows = [[f"linear probe, {name}", number(score, ".2f")] for name, score in reversed(found["probe_r2"].items())]
        rows.append(["shift with the behaviour", number(found["behaviour_shift"], ".2f")])
    note = (
        "Of the encoder's z, before any fit. The probe is fitted on training tasks, and recovers the true task at 1; "
        "their average scores 0 in range. The shift is how far z moves when only the policy changes, over the "
        "distance between tasks."
    )
    return Sheet("Representation", ["measure", "value"], 1, rows, note)


def ranges_text(ranges: Mapping[str, Sequence[Sequence[float]]]) -> str:
    return ", ".join(
        f"{name} " + " or ".join(f"{low:.4g}" if low == high else f"{low:.4g} to {high:.4g}" for low, high in intervals)
        for name, intervals in ranges.items()
    )


def number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
