"""A study as one HTML page, with its tables and figures also as files for a paper."""

import re
from pathlib import Path

from .files import write_figures, write_tables
from .page import write_page
from .study_cells import by_family, read_groups, read_study_file
from .study_plots import curves_figure, intervals_figure, learning_figure
from .study_tables import SHEETS

FIGURES = {"returns": intervals_figure, "extrapolation": curves_figure, "learning": learning_figure}


def write_study_report(folder: Path) -> Path:
    groups = read_groups(folder)
    sheets = {name: make(groups) for name, make in SHEETS.items()}
    write_tables(folder, sheets)
    finished = by_family([group for group in groups if group.results])
    families = {family: re.sub(r"\W+", "_", family).strip("_") for family in finished}
    figures = {f"{families[x]}-{kind}": draw(some) for x, some in finished.items() for kind, draw in FIGURES.items()}
    images = write_figures(folder, figures)
    title, presets = read_study_file(folder)["title"], sorted({g.cells[0]["preset"] for g in groups})
    return write_page(folder, "study", title=title, presets=presets, sheets=sheets, families=families, images=images)
