"""A study's results as tables of text."""

import tomllib
from collections import Counter
from functools import cache
from importlib.resources import files
from statistics import fmean
from typing import Any

from .statistics import Estimate, interquartile_mean, mean_over_seeds, probability_of_improvement
from .study_cells import Group, by_family
from .tables import CONTROLS, CONTROLS_NOTE, Sheet, number, unsolved_note, verdict

INTERVALS = "Mean over training seeds ± half its 95% interval (Student's t)."
MEASURES = {
    "error": "1-step error",
    "median_error": "median",
    "wrong_context_error": "wrong context",
    "coverage_90": "in 90% interval",
    "warning_auroc": "warning AUROC",
    "probe_r2": "probe R²",
    "behaviour_shift": "behaviour shift",
}


def summary_sheet(groups: list[Group]) -> Sheet:
    conditions = _summarised_conditions(groups)
    rows = [
        [group.family, group.variant, _seeds(group), *(mean_text(group.rows(name), "return") for name in conditions)]
        for group in groups
    ]
    headers, note = ["family", "variant", "seeds", *conditions], f"Return of the default planner. {INTERVALS}"
    if any(papers := [published_text(group) for group in groups]):
        headers, rows = [*headers, "published"], [[*row, paper or "-"] for row, paper in zip(rows, papers, strict=True)]
        note += " Published: the UNICORN paper's iid / behavior_ood, trained on the whole range of tasks, under"
        note += " another simulator version and on other data."
    if any(name.startswith("few_shot") for name in conditions):
        note += " few_shot_K: the hardest tasks with no context given, after K episodes of the agent's own."
    return Sheet("Returns", headers, 2, rows, note + _fewer_tasks(groups))


def learning_sheet(groups: list[Group]) -> Sheet:
    curves = [group for group in groups if len(group.episodes) > 1]
    episodes = max((group.episodes for group in curves), key=len, default=[])
    rows = [
        [
            *(group.family, group.variant, str(len(group.rows(group.episodes[-1])))),
            *(mean_text(group.rows(name), "return") for name in episodes),
            oracle_text(group.rows(group.episodes[-1])),
        ]
        for group in curves
    ]
    headers = ["family", "variant", "seeds", *(name.removeprefix("few_shot_") for name in episodes), "oracle"]
    note = f"Return in the hardest tasks with no context given, after so many episodes of the agent's own. {INTERVALS}"
    return Sheet("Learning curves", headers, 2, rows, note + _fewer_tasks(curves))


def controls_sheet(groups: list[Group]) -> Sheet:
    rows = []
    for group in groups:
        for condition in (name for name in group.conditions if not name.startswith("few_shot")):
            runs = group.rows(condition)
            if all("context_gain" in row for row in runs):
                gain, _, high = mean_over_seeds([row["context_gain"] for row in runs])
                margin = 2 * runs[0]["context_gain_se"] if high is None else high - gain
                means = [mean_text(runs, key) for key in ("return", *CONTROLS[:3])]
                means[-1] += f" ± {margin:.1f}" * (high is None)
                names = group.family, group.variant, condition, verdict(gain, margin), _seeds(group)
                rows.append([*names, *means, mean_text(runs, "gap_closed", ".2f")])
    headers = ["family", "variant", "condition", "the context", "seeds", "return", "no context", "wrong context"]
    note = f"{CONTROLS_NOTE} {INTERVALS} With one seed, the gain's ± is two standard errors over tasks."
    return Sheet("What the context was worth", [*headers, "gain", "gap closed"], 4, rows, note)


def scores_sheet(groups: list[Group]) -> Sheet:
    conditions = _summarised_conditions(groups)
    rows = [
        [
            *(group.family, group.variant, _seeds(group)),
            *(mean_text(group.rows(name), "normalised_score", ".2f") for name in conditions),
            " / ".join(
                oracle_text(group.rows(name))
                for name in group.conditions
                if name == "iid" or name.startswith("task_ood")
            ),
        ]
        for group in groups
    ]
    note = f"(return - random) / (oracle - random). {INTERVALS} The oracle's return is in range / in each test range."
    note += _fewer_tasks(groups)
    for family, some in by_family(groups).items():
        if unsolved := unsolved_note(row for group in some for name in conditions for row in group.rows(name)):
            note += f" {family}: {unsolved}"
    return Sheet("Normalised scores", ["family", "variant", "seeds", *conditions, "oracle"], 2, rows, note)


def planners_sheet(groups: list[Group]) -> Sheet:
    names = list({row["planner"]: None for group in groups for result in group.results for row in result["rows"]})
    rows = [
        [
            *(group.family, group.variant, condition),
            _tally([row["planner"] for row in group.rows(condition)]),
            _seeds(group),
            *(mean_text(group.rows(condition, name), "return") for name in names),
        ]
        for group in groups
        for condition in group.conditions
        if not condition.startswith("few_shot") and any(not row["default"] for row in group.results[0]["rows"])
    ]
    note = f"{INTERVALS} Each seed's default planner is chosen on validation tasks."
    return Sheet("Planners", ["family", "variant", "condition", "default", "seeds", *names], 4, rows, note)


def measures_sheet(groups: list[Group]) -> Sheet:
    rows = [
        [
            *(group.family, group.variant, _seeds(group)),
            *(
                mean_text([r["measures"] for r in group.results], key, ".3f" if "error" in key else ".2f")
                for key in MEASURES
            ),
        ]
        for group in groups
    ]
    note = "On in-range test tasks. Median: the error of a typical step. The probe's contexts come from other tasks'"
    note += f" policies. {INTERVALS}"
    return Sheet("Models and representations", ["family", "variant", "seeds", *MEASURES.values()], 2, rows, note)


def statistics_sheet(groups: list[Group]) -> Sheet:
    rows, families = [], by_family(groups)
    for group in groups:
        for condition in group.conditions:
            returns, first, chance = group.task_returns(condition), families[group.family][0], ["-"] * 3
            if group is not first and condition in first.conditions and (same := first.same_tasks(group)).any():
                firsts = first.task_returns(condition)
                both = slice(min(firsts.shape[1], returns.shape[1]))
                chance = _columns(probability_of_improvement(firsts[:, both], returns[:, both], same), ".2f")
            mean = mean_over_seeds([row["return"] for row in group.rows(condition)])
            columns = *_columns(mean, ".1f"), *_columns(interquartile_mean(returns), ".1f"), *chance
            rows.append([group.family, group.variant, condition, _seeds(group), *columns])
    headers = [f"{name}{end}" for name in ("mean", "IQM", "P") for end in ("", " low", " high")]
    note = (
        "Low and high bound 95% intervals over training seeds. IQM: the interquartile mean over tasks. P: the "
        "probability of improvement, that the family's first variant beats this one in a random task. Its interval is "
        "a bootstrap over seeds, which is too narrow when they are few; or Student's, where runs have their own tasks."
    )
    return Sheet(
        "Statistics", ["family", "variant", "condition", "seeds", *headers], 3, rows, note + _fewer_tasks(groups)
    )


def missing_sheet(groups: list[Group]) -> Sheet:
    rows = [
        [group.family, group.variant, str(cell["seed"]), cell["error"] or "not run yet"]
        for group in groups
        for cell in group.missing
    ]
    return Sheet("Missing runs", ["family", "variant", "seed", "cause"], 4, rows, "No figure includes these runs.")


def releases_sheet(groups: list[Group]) -> Sheet:
    rows = [
        [group.family, group.variant, result["release"], result["commit"] or "-", str(cell["seed"])]
        for group in groups
        for cell, result in zip((c for c in group.cells if c not in group.missing), group.results, strict=True)
    ]
    note = "The release that finished each run. Settings that the study's file leaves out are those that it began with."
    return Sheet("Made by", ["family", "variant", "release", "commit", "seed"], 4, rows, note)


SHEETS = {
    "returns": summary_sheet,
    "learning": learning_sheet,
    "controls": controls_sheet,
    "scores": scores_sheet,
    "planners": planners_sheet,
    "measures": measures_sheet,
    "statistics": statistics_sheet,
    "releases": releases_sheet,
    "missing": missing_sheet,
}


def _summarised_conditions(groups: list[Group]) -> list[str]:
    """Of each group's few-shot episodes, the first and the last."""
    given = [name for group in groups for name in group.conditions if name not in group.episodes]
    played = [name for group in groups for name in group.episodes[:1] + group.episodes[-1:]]
    return list(dict.fromkeys(given + played))


def _fewer_tasks(groups: list[Group]) -> str:
    """A sentence for each family whose few-shot rows are not over all of its test tasks."""
    said = []
    for family, some in by_family([group for group in groups if group.episodes]).items():
        shares: dict[str, list[str]] = {}
        for group in some:
            played, tested = (group.task_returns(name).shape[1] for name in (group.episodes[0], "iid"))
            if played < tested:
                shares.setdefault(f"{played} of {tested}", []).append(group.variant)
        for share, variants in shares.items():
            which = "" if len(variants) == len(some) else f" ({'; '.join(variants)})"
            said.append(f" In {family}{which}, the agent with no context given plays only {share} tasks.")
    return "".join(said)


def _tally(names: list[str]) -> str:
    counts = Counter(names).most_common()
    return names[0] if len(counts) == 1 else ", ".join(f"{count} {name}" for name, count in counts)


def _seeds(group: Group) -> str:
    return f"{len(group.results)} of {len(group.cells)}" if group.missing else str(len(group.results))


def mean_text(rows: list[dict[str, Any]], key: str, form: str = "") -> str:
    if not rows or any(row[key] is None for row in rows):
        return "-"
    value, _, high = mean_over_seeds([row[key] for row in rows])
    form = form or (".0f" if abs(value) >= 20 else ".1f")
    return format(value, form) + ("" if high is None else f" ± {high - value:{form}}")


def oracle_text(rows: list[dict[str, Any]]) -> str:
    return f"{fmean(row['oracle_return'] for row in rows):.0f}"


def _columns(estimate: Estimate, form: str) -> list[str]:
    return [number(value, form) for value in estimate]


def published_text(group: Group) -> str:
    cell = group.cells[0]
    table = _paper().get(cell["env"] if cell["quality"] == "all" else f"{cell['env']}-{cell['quality']}", {})
    return " / ".join(map(str, table.get(cell["method"], ())))


@cache
def _paper() -> dict[str, dict[str, list[int]]]:
    return tomllib.loads((files("metamodel.configs") / "published" / "unicorn.toml").read_text(encoding="utf-8"))
