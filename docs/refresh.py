"""`python docs/refresh.py` rewrites the docs' tables and the README's plot from results/.

A page asks for a table with `<!-- table: STUDY SHEET -->` or `<!-- table: benchmarks NAME -->`, up to `<!-- end -->`.
"""

import re
from pathlib import Path

from metamodel.report.exports import as_markdown
from metamodel.report.study_cells import by_family, read_groups
from metamodel.report.study_plots import curves_figure
from metamodel.report.study_tables import SHEETS
from metamodel.report.tables import Sheet
from metamodel.storage import read_json

ROOT = Path(__file__).parent.parent
RESULTS, PAGES = ROOT / "results", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TABLE = re.compile(r"(<!-- table: (\S+) (\S+) -->\n).*?(<!-- end -->)", re.S)
PLOTTED = "ant_dir"


def refreshed(page: str) -> str:
    return TABLE.sub(lambda found: found[1] + as_markdown(_sheet(found[2], found[3])) + found[4], page)


def _sheet(source: str, name: str) -> Sheet:
    if source != "benchmarks":
        return SHEETS[name]([group for group in read_groups(RESULTS / source) if group.results])
    stored = read_json(RESULTS / "benchmarks.json")[name]
    note, figures = stored["title"].replace("`", "") + ".", stored["figures"].items()
    if stored.get("means"):
        rows = [[label, _short(mean), f"{float(f'{high - mean:.2g}'):g}"] for label, (mean, _, high) in figures]
        return Sheet(name, ["", "mean", "standard error"], 1, rows, note)
    rows = [
        [label, _short(median), f"{_short(low)} to {_short(high)}" * (low != high)]
        for label, (median, low, high) in figures
    ]
    return Sheet(name, ["", "median", "range"], 1, rows, note)


def _short(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(refreshed(path.read_text(encoding="utf-8")), encoding="utf-8")
    figure = curves_figure(by_family(read_groups(RESULTS / "default"))[PLOTTED])
    assert figure is not None
    figure.set_size_inches(9, 3.2)
    figure.axes[0].set_ylim(bottom=0)  # where random actions are
    figure.savefig(ROOT / "docs" / "extrapolation.png", dpi=100)
