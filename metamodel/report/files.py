"""A page's tables and figures as files for a paper, in the folders `tables` and `figures` beside it."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from ..storage import replacing, write_text
from .drawing import data_uri
from .exports import FORMATS
from .tables import Sheet


def write_tables(folder: Path, sheets: Mapping[str, Sheet]) -> None:
    (folder / "tables").mkdir(exist_ok=True)
    for name, sheet in sheets.items():
        for suffix, export in FORMATS.items():
            if sheet.rows:
                write_text(folder / "tables" / f"{name}.{suffix}", export(sheet))
            else:
                (folder / "tables" / f"{name}.{suffix}").unlink(missing_ok=True)


def write_figures(folder: Path, figures: Mapping[str, Figure | None]) -> dict[str, str]:
    """As PDF. Returns each as an image for the page."""
    (folder / "figures").mkdir(exist_ok=True)
    images = {}
    for name, figure in figures.items():
        path = folder / "figures" / f"{name}.pdf"
        if figure is None:
            path.unlink(missing_ok=True)
            continue
        images[name] = data_uri(figure)
        figure.set_layout_engine(None)  # it is laid out now, which is half the time of drawing it
        with replacing(path) as partial:
            figure.savefig(partial, metadata={"CreationDate": None})
    return images
