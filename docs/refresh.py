"""`python docs/refresh.py` rewrites every table in the docs from results/.

A page asks for one with `<!-- table: SOURCE NAME -->`, up to `<!-- end -->`. SOURCE is `benchmarks` and NAME one of
them; or SOURCE is a study, several joined by +, or `all`, and NAME one of `SHEETS`.
"""

import re
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from metamodel.report.exports import as_markdown
from metamodel.report.study_cells import STUDY_FILE, Group, by_family, read_groups, read_study_file
from metamodel.report.study_tables import published_text
from metamodel.report.tables import Sheet
from metamodel.storage import read_json
from metamodel.study.grid import read_study

ROOT = Path(__file__).parent.parent
RESULTS, PAGES = ROOT / "results", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TABLE = re.compile(r"(<!-- table: (\S+) (\S+) -->\n).*?(<!-- end -->)", re.S)
NEW_ROBOTS = {
    "cheetah_crippled": "has lost a motor that always worked in the logs",
    "cheetah_mass": "is much lighter or heavier",
    "hopper_param": "has more extreme masses or frictions",
}


def refreshed(page: str) -> str:
    return TABLE.sub(lambda found: found[1] + as_markdown(_sheet(*found.group(2, 3))).rstrip() + "\n" + found[4], page)


def _sheet(source: str, name: str) -> Sheet:
    return _benchmark(name) if source == "benchmarks" else SHEETS[name](groups_of(source))


def groups_of(studies: str) -> list[Group]:
    folders = [RESULTS / name for name in studies.split("+") if (RESULTS / name).exists()]
    groups = [group for folder in folders for group in read_groups(folder) if group.results]
    return [group for some in by_family(groups).values() for group in some]


def _over_runs(group: Group, condition: str) -> str:
    """The mean, and in brackets the worst and the best run."""
    values = [row["return"] for row in group.rows(condition)]
    return f"{fmean(values):,.0f} ({min(values):,.0f} to {max(values):,.0f})"


def _mean(group: Group, condition: str, key: str) -> str:
    return f"{fmean(row[key] for row in group.rows(condition)):,.0f}"


def _episodes(*numbers: int) -> dict[str, str]:
    """Columns of a learning curve, and their conditions."""
    return {f"episode {number}": f"few_shot_{number - 1}" for number in numbers}


def _headline(groups: list[Group]) -> Sheet:
    by_env, episodes = {group.env: group for group in groups}, _episodes(1, 2, 6)
    rows = [
        [
            *(env, news, _mean(by_env[env], "few_shot_0", "no_context_return")),
            *(_over_runs(by_env[env], condition) for condition in episodes.values()),
            _mean(by_env[env], "few_shot_5", "oracle_return"),
        ]
        for env, news in NEW_ROBOTS.items()
    ]
    return Sheet("", ["family", "the new robot", "not adapting", *episodes, "oracle"], 2, rows, "")


def _returns(groups: list[Group]) -> Sheet:
    keys = "no_context_return", "wrong_context_return", "oracle_return"
    rows = [
        [group.family, condition, _over_runs(group, condition), *(_mean(group, condition, key) for key in keys)]
        for group in groups
        for condition in group.conditions
        if condition not in group.episodes
    ]
    return Sheet("", ["family", "condition", "return", "no context", "wrong context", "oracle"], 2, rows, "")


def _ablations(groups: list[Group]) -> Sheet:
    """Of the seeds that all of a family's variants have, so that they share their logs and tasks."""
    (groups,) = (some for some in by_family(groups).values() if len(some) > 1)
    runs = [dict(zip(_finished_seeds(group), group.results, strict=True)) for group in groups]
    seeds = sorted(set.intersection(*map(set, runs)))
    shared = [replace(group, results=[own[seed] for seed in seeds]) for group, own in zip(groups, runs, strict=True)]
    columns = {"given a context": "task_ood"} | _episodes(1, 2, 3, 4)
    rows = [[group.variant, *(_over_runs(group, condition) for condition in columns.values())] for group in shared]
    return Sheet("", ["agent", *columns], 1, rows, "")


def _finished_seeds(group: Group) -> list[int]:
    return [cell["seed"] for cell in group.cells if cell not in group.missing]


def _beside_published(groups: list[Group]) -> Sheet:
    """The leading columns are the settings in which the groups differ."""
    keys = [key for key in ("env", "method", "quality") if len({group.cells[0][key] for group in groups}) > 1]
    conditions = "iid", "behavior_ood"
    rows = [
        [*(group.cells[0][key] for key in keys), *(_over_runs(group, x) for x in conditions), published_text(group)]
        for group in groups
    ]
    return Sheet("", [*keys, *conditions, "published"], len(keys), rows, "")


def _progress(_: list[Group]) -> Sheet:
    rows = []
    for path in sorted((ROOT / "configs" / "studies").glob("*.toml")):
        stored = RESULTS / path.stem / STUDY_FILE
        results = read_study_file(stored.parent)["results"].values() if stored.exists() else []
        commits = ", ".join(sorted({result["commit"] for result in results})) or "-"
        rows.append([path.stem, commits, str(len(results)), str(len(read_study(path).cells))])
    return Sheet("", ["study", "commit", "runs done", "runs planned"], 2, rows, "")


def _benchmark(name: str) -> Sheet:
    """Where most figures are labelled "row: column", they make a grid with the others under it. Else one row."""
    stored = read_json(RESULTS / "benchmarks.json", "benchmarks")[name]
    figures = {label: _with_spread(*figure, stored["means"]) for label, figure in stored["figures"].items()}
    cells = {tuple(label.split(": ")): text for label, text in figures.items() if ": " in label}
    title = stored["title"].replace("`", "")
    if 2 * len(cells) <= len(figures):
        return Sheet(name, list(figures), 0, [list(figures.values())], f"{title}.")
    rows, columns = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
    grid = [[row, *(cells.get((row, column), "") for column in columns)] for row in rows]
    others = "".join(f"; {label}: {text}" for label, text in figures.items() if ": " not in label)
    return Sheet(name, ["", *columns], 1, grid, f"{title}{others}.")


def _with_spread(value: float, low: float, high: float, is_mean: bool) -> str:
    if is_mean and high > value:
        return f"{_short(value)} ± {float(f'{high - value:.2g}'):g}"
    if not is_mean and high > low:
        return f"{_short(value)} ({_short(low)} to {_short(high)})"
    return _short(value)


def _short(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


SHEETS = {
    "headline": _headline,
    "returns": _returns,
    "ablations": _ablations,
    "published": _beside_published,
    "progress": _progress,
}

if __name__ == "__main__":
    for path in PAGES:
        path.write_text(refreshed(path.read_text(encoding="utf-8")), encoding="utf-8")
