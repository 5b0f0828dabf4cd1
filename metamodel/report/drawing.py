"""What the report's figures share. Nothing here uses pyplot or changes matplotlib's settings."""

import re
from base64 import b64encode
from collections.abc import Collection, Mapping, Sequence
from io import StringIO
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, StrMethodFormatter

Results = Mapping[str, Any]

WIDE, HALF = 10.0, 4.9  # inches: the page's column, and one of two figures side by side
INK, GREY, SHADE = "#1a1a1a", "#8a8a8a", "#e1ebf4"
BLUE, GREEN, RED, PURPLE = "#0072b2", "#009e73", "#d55e00", "#cc79a7"  # Okabe and Ito's, safe for colour blindness
COLOURS = (RED, BLUE, GREEN, PURPLE, "#e69f00", "#56b4e9", GREY)  # of variants or runs
ORACLE: dict[str, Any] = {"color": INK, "linewidth": 1.2}
RANDOM: dict[str, Any] = {"color": GREY, "linewidth": 1.2, "linestyle": ":"}


class Look(NamedTuple):
    label: str
    colour: str
    marker: str
    hollow: bool = False


CONDITIONS = {
    "iid": Look("in range (iid)", BLUE, "o"),
    # Hollow, because it has the tasks of `iid` and often lies exactly on them.
    "behavior_ood": Look("in range, other policy (behavior_ood)", GREEN, "s", hollow=True),
    "task_ood": Look("out of range (task_ood)", RED, "D"),
    "held_out": Look("held-out tasks", BLUE, "o"),
}
FURTHER_COLOURS = ("#7f3b08", "#e69f00", "#542788")


def conditions(table: Collection[str]) -> list[str]:
    """The test conditions that `table` has, always in the same order."""
    return [name for name in CONDITIONS if name in table] + sorted(x for x in table if x.startswith("task_ood_"))


def looks(table: Collection[str]) -> dict[str, Look]:
    """Of those conditions."""
    further = zip((name for name in conditions(table) if name not in CONDITIONS), cycle(FURTHER_COLOURS))
    known = {name: look for name, look in CONDITIONS.items() if name in table}
    return known | {name: Look(f"out of range ({name})", colour, "v") for name, colour in further}


def floats(values: Sequence[Any]) -> np.ndarray:
    """None and infinities become NaN, which is left undrawn."""
    array = np.array(values, dtype=float)
    return np.where(np.isfinite(array), array, np.nan)


def panels(
    width: float, height: float, columns: int = 1, rows: int = 1, heights: Sequence[float] | None = None, **shared: Any
) -> tuple[Figure, list]:
    """`heights` are the rows' shares, and `shared` is matplotlib's `sharex` and `sharey`."""
    figure = Figure((width, height), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, height_ratios=heights, **shared).flat)
    for ax in axes:
        ax.tick_params(labelsize=9, length=0)
        ax.grid(color="#000000", alpha=0.08)
        ax.set_axisbelow(True)
        ax.spines[:].set_color("#b5b5b5")
        ax.spines[["top", "right"]].set_visible(False)
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
    return figure, axes


def shade(ax: Axes, low: float, high: float) -> None:
    """A training range. The thick edge keeps a range of one value visible."""
    ax.axvspan(low, high, color=SHADE, linewidth=14 if low == high else 0, zorder=0, label="training range")


def label(ax: Axes, title: str = "", x: str = "", y: str = "") -> None:
    """Users name families and parameters, so neither `$` nor TeX may mean anything here."""
    plain: dict[str, Any] = {"parse_math": False, "usetex": False, "fontsize": 10}
    # A fixed height spares matplotlib from measuring the whole panel to place the title.
    ax.set_title(title, fontweight="bold", y=1.0, pad=6, **plain)
    ax.set_xlabel(x, **plain)
    ax.set_ylabel(y, **plain)


def dots(ax: Axes, x: Any, y: Any, look: Look, joined: bool = False) -> None:
    (line,) = ax.plot(x, y, look.marker, color=look.colour, label=look.label, linewidth=1.2)
    if look.hollow:
        line.set(markersize=6.5, fillstyle="none", linestyle=":" if joined else "")
    else:
        line.set(markersize=5.5, markeredgecolor="white", markeredgewidth=0.5, linestyle="-" if joined else "")


def log_y(*axes: Axes, ticks: int = 8) -> None:
    """A log scale around what is already drawn, if any of it is above zero. Several panels must share their y axis."""
    values = np.concatenate([[], *(floats(np.ravel(line.get_ydata()).tolist()) for ax in axes for line in ax.lines)])
    if not (values := values[values > 0]).size:
        return
    margin = max(1.5, (values.max() / values.min()) ** 0.08)
    low, high = values.min() / margin, values.max() * margin
    axes[0].set_ylim(low, high)
    axes[0].set_yscale("log", nonpositive="mask")
    log_ticks(axes[0].yaxis, low, high, ticks)


def log_ticks(axis: Axis, low: float, high: float, most: int = 6) -> None:
    decades = np.log10(high / low)
    subs = (1, 2, 5) if 3 * decades < most - 1 else (1, 3) if 2 * decades < most else (1,)
    axis.set_major_locator(LogLocator(subs=subs, numticks=most) if decades > 0.6 else MaxNLocator(4, steps=[1, 2, 5]))
    axis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axis.set_minor_locator(NullLocator())


def legend(figure: Figure, columns: int) -> None:
    """One legend under all the panels, where it hides no point."""
    entries = {name: handle for ax in figure.axes for handle, name in zip(*ax.get_legend_handles_labels(), strict=True)}
    drawn = figure.legend(
        entries.values(), entries, loc="outside lower center", ncols=columns, frameon=False, fontsize=9, columnspacing=1
    )
    for text in drawn.get_texts():
        text.set(parse_math=False, usetex=False)


def data_uri(figure: Figure) -> str:
    """The figure as an SVG image. Its random ids are numbered, so the same results give the same bytes."""
    text = StringIO()
    figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    ids: dict[str, int] = {}
    svg = re.sub(
        r'(?<=[#"])[mp][0-9a-f]{10}\b', lambda found: f"i{ids.setdefault(found[0], len(ids))}", text.getvalue()
    )
    return "data:image/svg+xml;base64," + b64encode(svg.encode()).decode()
