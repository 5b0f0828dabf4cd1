"""`python docs/refresh.py` rewrites every table in the docs from results/.

A page asks for one with `<!-- table: SOURCE NAME -->`, up to `<!-- end -->`. SOURCE is a study, or several joined
by +, and NAME one of its sheets; or `benchmarks` and a benchmark; or `all`, and one of `OWN_SHEETS`.
"""

import re
from dataclasses import replace
from pathlib import Path

from metamodel.report.exports import as_markdown
from metamodel.report.study_cells import STUDY_FILE, Group, by_family, read_groups, read_study_file
from metamodel.report.study_tables import SHEETS, mean_text, oracle_text
from metamodel.report.tables import Sheet
from metamodel.storage import read_json
from metamodel.study.grid import read_study

ROOT = Path(__file__).parent.parent
RESULTS, PAGES = ROOT / "results", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TABLE = re.compile(r"(<!-- table: (\S+) (\S+) -->\n).*?(<!-- end -->)", re.S)
SPREAD = "± is half the 95% interval over runs."
CURVES = "A numbered column is the return after so many episodes of the agent's own."
HEADLINE = {
    ("cheetah_crippled", "default"): "loses a motor that it never lost in training",
    ("cheetah_mass", "default"): "is much lighter or heavier",
    ("hopper_param", "default"): "has more extreme masses or frictions",
    ("ant_dir", "no symmetries"): "must head the other way, and is told of no symmetry",
}


def refreshed(page: str) -> str:
    return TABLE.sub(lambda found: found[1] + as_markdown(_sheet(found[2], found[3])) + found[4], page)


def _sheet(source: str, name: str) -> Sheet:
    if source == "all":
        return OWN_SHEETS[name]()
    return _benchmark(name) if source == "benchmarks" else SHEETS[name](groups_of(source))


def groups_of(studies: str) -> list[Group]:
    folders = [RESULTS / name for name in studies.split("+") if (RESULTS / name).exists()]
    groups = [group for folder in folders for group in read_groups(folder) if group.results]
    return [group for some in by_family(groups).values() for group in some]


def _headline() -> Sheet:
    rows = []
    for group in groups_of("default"):
        if news := HEADLINE.get((group.env, group.variant)):
            first, second, last = (group.rows(f"few_shot_{played}") for played in (0, 1, 5))
            figures = [mean_text(first, "no_context_return"), *(mean_text(x, "return") for x in (first, second, last))]
            rows.append([group.family, news, str(len(last)), *figures, oracle_text(last)])
    headers = ["family", "the new robot", "runs", "not adapting", "episode 1", "episode 2", "episode 6", "oracle"]
    return Sheet(
        "Out of range",
        headers,
        2,
        rows,
        f"Mean return in 6 new tasks a run. Not adapting is the same agent, which observes nothing. {SPREAD}",
    )


def _returns() -> Sheet:
    rows = [
        [
            group.family + f", {group.variant}" * (group.variant != "default"),
            *(condition, str(len(runs := group.rows(condition)))),
            *(mean_text(runs, key) for key in ("return", "no_context_return", "wrong_context_return")),
            oracle_text(runs),
        ]
        for group in groups_of("default")
        for condition in group.conditions
        if condition not in group.episodes and group.variant != "not learning"
    ]
    headers = ["family", "condition", "runs", "return", "no context", "wrong context", "oracle"]
    return Sheet("Returns", headers, 2, rows, SPREAD)


def _curves() -> Sheet:
    groups = [group for group in groups_of("default") if len(group.episodes) > 1]
    rows = [
        [
            *(group.family, group.variant, str(len(last := group.rows("few_shot_5")))),
            *(mean_text(group.rows(f"few_shot_{played}"), "return") for played in (0, 1, 2, 5, 10)),
            oracle_text(last),
        ]
        for group in groups
    ]
    return Sheet("Curves", ["family", "agent", "runs", "0", "1", "2", "5", "10", "oracle"], 2, rows, CURVES)


def _ablations() -> Sheet:
    """Of the seeds that all of a family's variants have, so that they share their logs and tasks."""
    rows = []
    for groups in by_family(groups_of("default+ablations")).values():
        if not any(group.variant == "no encoder" for group in groups):
            continue
        runs = [dict(zip(_finished_seeds(group), group.results, strict=True)) for group in groups]
        seeds = sorted(set.intersection(*map(set, runs)))
        for group, by_seed in zip(groups, runs, strict=True):
            shared = replace(group, results=[by_seed[seed] for seed in seeds])
            conditions = "iid", "task_ood", "few_shot_0", "few_shot_1", "few_shot_5"
            means = [mean_text(shared.rows(condition), "return") for condition in conditions]
            rows.append([group.family, group.variant, str(len(seeds)), *means])
    headers = ["family", "agent", "runs", "iid", "task_ood", "0", "1", "5"]
    note = f"Return after one episode of context, and without. {CURVES} {SPREAD}"
    return Sheet("Ablations", headers, 2, rows, note)


def _finished_seeds(group: Group) -> list[int]:
    return [cell["seed"] for cell in group.cells if cell not in group.missing]


def _progress() -> Sheet:
    rows = []
    for path in sorted((ROOT / "configs" / "studies").glob("*.toml")):
        stored = RESULTS / path.stem / STUDY_FILE
        results = read_study_file(stored.parent)["results"].values() if stored.exists() else []
        commits = ", ".join(sorted({result["commit"] for result in results})) or "-"
        study = read_study(path)
        rows.append([path.stem, study.title, commits, str(len(results)), str(len(study.cells))])
    return Sheet("Studies", ["study", "subject", "commit", "runs done", "runs planned"], 3, rows, "")


def _benchmark(name: str) -> Sheet:
    """Where most figures are labelled "row: column", they make a grid with the others under it. Else one row."""
    stored = read_json(RESULTS / "benchmarks.json", "benchmarks")[name]
    figures = {label: _with_spread(*figure, stored["means"]) for label, figure in stored["figures"].items()}
    cells = {tuple(label.split(": ")): text for label, text in figures.items() if ": " in label}
    title, commit = stored["title"].replace("`", ""), f"Commit {stored['commit']}."
    if 2 * len(cells) <= len(figures):
        return Sheet(name, list(figures), 0, [list(figures.values())], f"{title}. {commit}")
    rows, columns = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
    grid = [[row, *(cells.get((row, column), "") for column in columns)] for row in rows]
    others = "".join(f"; {label}: {text}" for label, text in figures.items() if ": " not in label)
    return Sheet(name, ["", *columns], 1, grid, f"{title}{others}. {commit}")


def _with_spread(value: float, low: float, high: float, is_mean: bool) -> str:
    if is_mean and high > value:
        return f"{_short(value)} ± {float(f'{high - value:.2g}'):g}"
    if not is_mean and high > low:
        return f"{_short(value)} ({_short(low)} to {_short(high)})"
    return _short(value)


def _short(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


OWN_SHEETS = {
    "headline": _headline,
    "curves": _curves,
    "returns": _returns,
    "ablations": _ablations,
    "progress": _progress,
}

if __name__ == "__main__":
    for path in PAGES:
        path.write_text(refreshed(path.read_text(encoding="utf-8")), encoding="utf-8")
