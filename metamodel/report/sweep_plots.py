"""A sweep's figures: a column for each parameter, with its training range shaded."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from .drawing import (
    BLUE,
    COLOURS,
    GREY,
    INK,
    PURPLE,
    RANDOM,
    RED,
    WIDE,
    floats,
    label,
    legend,
    log_ticks,
    log_y,
    panels,
    shade,
)
from .sweep_tables import Row, Sweep, return_names, sweep_rows

ACROSS = 4  # parameters in a figure
RETURN_COLOURS = {"no_context_return": GREY, "return": BLUE, "learned_return": PURPLE}
MEASURES = {"error": "model error", "novelty": "novelty", "falls": "falls", "terminated": "ends early"}


def sweep_figures(sweep: Sweep) -> dict[str, Figure]:
    rows, figures = sweep_rows(sweep), {}
    every = [row for some in rows.values() for row in some]
    measures = [name for name in MEASURES if any(row[name] is not None for row in every)]
    if "falls" in measures or not any(row["terminated"] for row in every):
        measures = [name for name in measures if name != "terminated"]
    for key, names in _pages([*rows]):
        heights = [2.4] + [1.1] * len(measures)
        figure, axes = panels(
            WIDE, 0.9 + sum(heights), len(names), len(heights), sharex="col", sharey="row", heights=heights
        )
        for place, name in enumerate(names):
            top, *below = column = axes[place :: len(names)]
            values = [row["value"] for row in rows[name]]
            for field, text in return_names(sweep).items():
                _curve(top, rows[name], field, RETURN_COLOURS[field], text)
            top.plot(values, floats([row["random_return"] for row in rows[name]]), label="random actions", **RANDOM)
            for ax, measure in zip(below, measures, strict=True):
                ax.plot(values, floats([row[measure] for row in rows[name]]), ".-", color=RED, linewidth=1.2)
                if measure == "falls":
                    fallen = floats([row["fallen"] for row in rows[name]])
                    ax.fill_between(values, fallen, color=RED, alpha=0.2, linewidth=0, label="time after the fall")
                if measure == "novelty":
                    ax.axhline(1, color=INK, linewidth=0.8, linestyle="--", label="unfamiliar above this")
            for ax, y in zip(column, ["return", *map(MEASURES.get, measures)], strict=True):
                label(ax, name if ax is top else "", name if ax is column[-1] else "", "" if place else str(y))
                _along(ax, sweep["parameters"][name])
        for row, measure in enumerate(measures, start=1):
            _scale(axes[row * len(names) : (row + 1) * len(names)], measure)
        figure.align_ylabels()
        legend(figure, columns=4 if sweep["request"]["episodes"] else 6)
        figures[key] = figure
    return figures


def overlaid_figures(sweeps: Mapping[str, Sweep]) -> dict[str, Figure]:
    """The returns of several sweeps, along the parameters that they all have. The first one's range is shaded."""
    rows, figures = {title: sweep_rows(each) for title, each in sweeps.items()}, {}
    first = next(iter(sweeps.values()))
    for key, names in _pages([name for name in first["parameters"] if all(name in own for own in rows.values())]):
        figure, axes = panels(WIDE, 3.4, len(names), sharey="row")
        for ax, name in zip(axes, names, strict=True):
            for (title, own), colour in zip(rows.items(), cycle(COLOURS)):
                _curve(ax, own[name], "return", colour, f" {title}")  # a label that starts with _ would be dropped
            label(ax, name, name, "return" if ax is axes[0] else "")
            _along(ax, first["parameters"][name])
        legend(figure, columns=3)
        figures[key] = figure
    return figures


def _pages(names: Sequence[str]) -> Iterator[tuple[str, Sequence[str]]]:
    for page, start in enumerate(range(0, len(names), ACROSS), start=1):
        yield f"sweep_{page}" if start else "sweep", names[start : start + ACROSS]


def _curve(ax: Axes, rows: Sequence[Row], field: str, colour: str, text: str) -> None:
    x, mean, low, high = (
        floats([row[key] for row in rows]) for key in ("value", field, f"{field}_low", f"{field}_high")
    )
    ax.plot(x, mean, ".-", color=colour, linewidth=1.5, label=text)
    ax.fill_between(x, low, high, color=colour, alpha=0.18, linewidth=0)


def _along(ax: Axes, line: Mapping) -> None:
    values = [point["value"] for point in line["points"]]
    for low, high in line["trained"]:
        shade(ax, low, high)
    if line["is_log"]:
        ax.set_xscale("log")
        log_ticks(ax.xaxis, *(pick(*values, *(end for ends in line["trained"] for end in ends)) for pick in (min, max)))
    else:
        ax.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=not any(x % 1 for x in values)))


def _scale(row: Sequence[Axes], measure: str) -> None:
    """Of panels that share their y axis."""
    if measure in ("error", "novelty"):
        log_y(*row, ticks=4)
    else:
        row[0].set(ylim=(-0.08, 1.08), yticks=[0, 0.5, 1])
        row[0].yaxis.set_major_formatter(PercentFormatter(1))
