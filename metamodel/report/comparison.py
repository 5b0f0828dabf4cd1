"""Several runs or sweeps on one page. Each run's returns are set against the first one's, in the same tasks."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from ..errors import MetamodelError
from ..run.pipeline import RESULTS_FILE
from ..run.sweeping import read_sweep
from ..storage import read_json, sole_writer, write_text
from .drawing import COLOURS, GREY, WIDE, Results, conditions, label, legend, panels
from .files import write_figures, write_tables
from .page import write_page
from .statistics import mean_interval
from .sweep_plots import overlaid_figures
from .sweep_tables import verdicts
from .tables import Sheet

MARK = ".comparison"  # an empty file: this folder's page may be written over
Returns = dict[str, dict[tuple, float]]  # by condition, and then by task


class Pair(NamedTuple):
    """The returns of the first run and of another, in the tasks that both played."""

    condition: str
    name: str
    first: np.ndarray
    other: np.ndarray


def compare(folders: Sequence[Path], out: Path) -> tuple[Sheet, Path]:
    """The table of differences, and the page."""
    if len({folder.resolve() for folder in folders}) < len(folders):
        raise MetamodelError("a comparison needs different folders, and one is named twice")
    names = [folder.resolve().name for folder in folders]
    named = dict(zip(names if len({*names}) == len(names) else map(str, folders), folders, strict=True))
    runs = {name: read_json(path / RESULTS_FILE) for name, path in named.items() if (path / RESULTS_FILE).exists()}
    sweeps = {name: found for name, path in named.items() if (found := read_sweep(path))}
    if unfinished := [path for name, path in named.items() if name not in runs | sweeps]:
        raise MetamodelError(f"{unfinished[0]} has no {RESULTS_FILE}: it is not a finished run or sweep")
    if bare := [name for name, results in runs.items() if not results["rows"]]:
        raise MetamodelError(f"{named[bare[0]]} has no returns to compare: it was not scored in an environment")
    if len(envs := {each["env"] for each in (*runs.values(), *sweeps.values())}) > 1:
        raise MetamodelError(f"these are of different families, {' and '.join(sorted(envs))}, so they share no task")

    agents = {name: returns for run, results in runs.items() for name, returns in _agents(run, results).items()}
    first, pairs = next(iter(agents), ""), _pairs(agents)
    overlaid = overlaid_figures(sweeps) if len(sweeps) > 1 else {}
    if len(runs) > 1 and (unpaired := [name for name in [*agents][1:] if name not in {pair.name for pair in pairs}]):
        raise MetamodelError(
            f"{unpaired[0]} and {first} share no test task: their tasks.seed, tasks.test_count or ranges differ. "
            "A study compares such runs, and so does a report on their sweeps"
        )
    if len(runs) < len(named) and not (overlaid and len(sweeps) == len(named)):
        raise MetamodelError("these cannot be compared: give runs alone, or folders whose sweeps share a parameter")
    if not (out / MARK).exists() and any(out.glob("[!.]*")):
        raise MetamodelError(f"{out} already holds something else; choose another --out")

    sheet = _sheet(pairs, first)
    with sole_writer(out):
        write_text(out / MARK, "")
        write_tables(out, {"comparison": sheet})
        images = write_figures(out, {"paired": _figure(pairs, first), **overlaid})
        said = {name: verdicts(found) for name, found in sweeps.items()}
        return sheet, write_page(
            out, "comparison", env=envs.pop(), names=[*named], sheet=sheet, images=images, said=said
        )


def _agents(run: str, results: Results) -> dict[str, Returns]:
    """Its default planner, or another if that was not scored; and each agent of the user's."""
    planner = max(results["rows"], key=lambda row: row["default"])["planner"]
    agents: dict[str, Returns] = {}
    for row in sorted(results["rows"], key=lambda row: row["planner"] != planner):
        if (row["planner"] == planner or ":" in row["planner"]) and row["tasks"] in results["tasks"]:
            vectors = np.hstack([*results["tasks"][row["tasks"]]["parameters"].values()]).tolist()
            seen, returns = Counter[tuple](), {}
            for task, earned in zip(map(tuple, vectors), row["task_returns"], strict=False):
                seen[task] += 1  # a family with few tasks repeats them
                if earned is not None:
                    returns[task, seen[task]] = earned
            agents.setdefault(f"{run} ({row['planner']})", {})[row["condition"]] = returns
    return agents


def _pairs(agents: Mapping[str, Returns]) -> list[Pair]:
    first, pairs = next(iter(agents.values()), {}), []
    for condition, ours in first.items():
        for name, returns in [*agents.items()][1:]:
            theirs = returns.get(condition, {})
            if both := [(ours[task], theirs[task]) for task in ours if task in theirs]:
                pairs.append(Pair(condition, name, *np.transpose(both)))
    return pairs


def _sheet(pairs: Sequence[Pair], first: str) -> Sheet:
    rows = []
    for condition, name, ours, theirs in pairs:
        mean, low, high = mean_interval(theirs - ours)
        verdict = (
            "no clear difference" if low is None or high is None or low <= 0 <= high else ("worse", "better")[mean > 0]
        )
        means = ("-" if x is None else f"{x:.1f}" for x in (ours.mean(), theirs.mean(), mean, low, high))
        rows.append([condition, name, verdict, str(len(ours)), *means, str((theirs > ours).sum())])
    note = (
        f"Each run against the first, {first}, in the tasks that both played. Low and high bound the 95% interval of "
        "the difference, paired by task (Student's t). Wins: the tasks in which it earned more. Each run is one "
        "training seed, so this compares two models; to compare two methods, run a study."
    )
    headers = ["condition", "run", "verdict", "tasks", "first", "return", "difference", "low", "high", "wins"]
    return Sheet(f"Against {first}", headers, 3, rows, note)


def _figure(pairs: Sequence[Pair], first: str) -> Figure | None:
    if not (shown := conditions({pair.condition for pair in pairs})):
        return None
    figure, axes = panels(WIDE, 3.7, len(shown))
    colours = dict(zip(dict.fromkeys(pair.name for pair in pairs), cycle(COLOURS[1:])))
    for ax, condition in zip(axes, shown, strict=True):
        for pair in (pair for pair in pairs if pair.condition == condition):
            ax.plot(
                pair.first, pair.other, "o", color=colours[pair.name], markersize=4.5, alpha=0.8, label=f" {pair.name}"
            )
        ends = [min(ax.get_xlim() + ax.get_ylim()), max(ax.get_xlim() + ax.get_ylim())]
        ax.plot(ends, ends, color=GREY, linewidth=0.8, zorder=1)
        ax.locator_params(nbins=4)
        label(ax, condition, f"return of {first}", "return of the other" if ax is axes[0] else "")
    legend(figure, columns=3)
    return figure
