"""`python docs/refresh.py` rewrites every table in the docs from results/.

A page asks for one with `<!-- table: SOURCE NAME -->`, up to `<!-- end -->`. SOURCE is a study, or several joined
by +, and NAME one of its sheets; or `benchmarks` and a benchmark; or `all`, and `headline` or `progress`.
"""

import re
from pathlib import Path
from statistics import fmean

from metamodel.report.exports import as_markdown
from metamodel.report.study_cells import STUDY_FILE, Group, by_family, read_groups, read_study_file
from metamodel.report.study_tables import SHEETS, mean_text
from metamodel.report.tables import Sheet
from metamodel.storage import read_json
from metamodel.study.grid import read_study

ROOT = Path(__file__).parent.parent
RESULTS, PAGES = ROOT / "results", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TABLE = re.compile(r"(<!-- table: (\S+) (\S+) -->\n).*?(<!-- end -->)", re.S)
FEWEST_RUNS = 3
"""With fewer, a baseline could be the best through an easy draw of tasks."""
HEADLINE = {
    "cheetah_crippled": "loses a motor that it never lost in training",
    "pendulum": "is much lighter and longer, or heavier and shorter",
    "hopper_param": "has more extreme masses or frictions",
    "cheetah_mass": "is much lighter or heavier",
    "cheetah_vel": "must run faster than ever",
    "ant_dir": "must head the other way",
}


def refreshed(page: str) -> str:
    return TABLE.sub(lambda found: found[1] + as_markdown(_sheet(found[2], found[3])) + found[4], page)


def _sheet(source: str, name: str) -> Sheet:
    if source == "all":
        return {"headline": _headline, "progress": _progress}[name]()
    return _benchmark(name) if source == "benchmarks" else SHEETS[name](_groups(source))


def _groups(studies: str) -> list[Group]:
    folders = [RESULTS / name for name in studies.split("+") if (RESULTS / name).exists()]
    groups = [group for folder in folders for group in read_groups(folder) if group.results]
    return [group for some in by_family(groups).values() for group in some]


def _headline() -> Sheet:
    rows, families = [], by_family(_groups("default+methods"))
    for family in (name for name in HEADLINE if name in families):
        ours, *others = families[family]
        condition = "task_ood_extreme" if family == "pendulum" else "task_ood"
        baselines = [g for g in others if g.variant != "no symmetries" and len(g.results) >= FEWEST_RUNS]
        baselines = [g for g in baselines if g.same_tasks(ours).any(1).all()]  # each run has the tasks of one of ours
        best = max(baselines, key=lambda group: fmean(row["return"] for row in group.rows(condition)), default=None)
        rival = "-"
        if best:
            runs = f", {len(best.results)} runs" * (len(best.results) != len(ours.results))
            rival = f"{mean_text(best.rows(condition), 'return')} ({best.cells[0]['method']}{runs})"
        figures = [mean_text(ours.rows(condition), key) for key in ("return", "no_context_return", "oracle_return")]
        rows.append([family, HEADLINE[family], str(len(ours.results)), *figures[:2], rival, figures[2]])
    headers = ["family", "the new robot", "runs", "ours", "no context", "best baseline", "oracle"]
    note = "Return after one episode in the new task. With several runs, ± is half the 95% interval."
    return Sheet("Out of range", headers, 2, rows, note)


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


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(refreshed(path.read_text(encoding="utf-8")), encoding="utf-8")
