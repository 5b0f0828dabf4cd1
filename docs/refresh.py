"""`python docs/refresh.py` rewrites every table in the docs from results/.

A page asks for one with `<!-- table: SOURCE NAME -->`, up to `<!-- end -->`. SOURCE is a study, or several joined
by +, and NAME one of its sheets; or `benchmarks` and a benchmark; or `all`, and one of `OWN_SHEETS`.
"""

import re
from pathlib import Path

from metamodel.report.exports import as_markdown
from metamodel.report.study_cells import STUDY_FILE, Group, by_family, read_groups, read_study_file
from metamodel.report.study_tables import INTERVALS, SHEETS, mean_text, oracle_text
from metamodel.report.tables import Sheet
from metamodel.storage import read_json
from metamodel.study.grid import read_study

ROOT = Path(__file__).parent.parent
RESULTS, PAGES = ROOT / "results", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TABLE = re.compile(r"(<!-- table: (\S+) (\S+) -->\n).*?(<!-- end -->)", re.S)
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
        "Mean return in 6 new tasks a run. Not adapting is the same agent, which observes nothing.",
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
    return Sheet("Returns", headers, 2, rows, INTERVALS)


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
    stored = read_json(RESULTS / "benchmarks.json", "benchmarks")[name]
    note, figures = f"{stored['title'].replace('`', '')}. Commit {stored['commit']}.", stored["figures"].items()
    if stored["means"]:
        rows = [[label, _short(mean), f"{float(f'{high - mean:.2g}'):g}"] for label, (mean, _, high) in figures]
        return Sheet(name, ["", "mean", "standard error"], 1, rows, note)
    rows = [
        [label, _short(median), f"{_short(low)} to {_short(high)}" * (low != high)]
        for label, (median, low, high) in figures
    ]
    if not any(row[2] for row in rows):
        return Sheet(name, ["", "measured"], 1, [row[:2] for row in rows], note)
    return Sheet(name, ["", "median", "range"], 1, rows, note)


def _short(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


OWN_SHEETS = {"headline": _headline, "returns": _returns, "progress": _progress}

if __name__ == "__main__":
    for path in PAGES:
        path.write_text(refreshed(path.read_text(encoding="utf-8")), encoding="utf-8")
