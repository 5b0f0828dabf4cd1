"""Return and model error against where each test task lies, relative to the training range."""

from collections.abc import Sequence
from math import tau
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .drawing import (
    GREY,
    INK,
    ORACLE,
    PURPLE,
    RANDOM,
    SHADE,
    WIDE,
    Look,
    Results,
    conditions,
    dots,
    floats,
    label,
    legend,
    log_y,
    looks,
    panels,
)
from .return_plots import few_shot_rows, shown_rows

Intervals = Sequence[Sequence[float]]


class TaskAxis(NamedTuple):
    """One number for each test task, and where training lies along it."""

    parameter: str | None
    """None if the number is the distance from the training range."""
    polar: bool
    places: dict[str, np.ndarray]
    train: Intervals
    ood: Intervals

    def of(self, row: Results) -> np.ndarray:
        """The places of a row's tasks, which may be only the first few of their set."""
        return self.places[row["tasks"]][: len(row["task_returns"])]


def task_axis(results: Results) -> TaskAxis:
    """The parameter itself where one number tells in-range from OOD tasks; otherwise the distance."""
    tasks, ranges = {name: results["tasks"][name] for name in conditions(results["tasks"])}, results["ranges"]
    tested = [box for key, box in ranges.items() if key != "train"]
    for name, train in ranges["train"].items():
        values = {condition: floats(fields["parameters"][name]) for condition, fields in tasks.items()}
        one_number = all((some == some[:, :1]).all() for some in values.values())
        polar = name in results["angles"]
        if one_number and (len(ranges["train"]) == 1 or (polar and all({*box} <= {name} for box in tested))):
            places = {condition: some[:, 0] for condition, some in values.items()}
            return TaskAxis(name, polar, places, train, [each for box in tested for each in box.get(name, [])])
    places = {condition: floats(fields["distance"]) for condition, fields in tasks.items()}
    every = np.concatenate([[0], *places.values()])
    return TaskAxis(None, False, places, [(every.min() - 0.03 * np.ptp(every), 0)], [])


def extrapolation_figure(results: Results) -> Figure | None:
    """None for a run without an environment. Save it with `figure.savefig(path, dpi=150)`."""
    if not results["rows"]:
        return None
    axis, rows = task_axis(results), shown_rows(results)
    figure, axes = panels(WIDE, 5.4 if axis.polar else 4.2, columns=1 if results["model_free"] else 2, polar=axis.polar)
    left = axes[0]

    _references(left, axis, [row for name, row in rows.items() if name != "behavior_ood"])
    for name, row in rows.items():
        dots(left, axis.of(row), floats(row["task_returns"]), looks(axis.places)[name])
    if len(played := few_shot_rows(results)) > 1:
        look = Look(f"no context, after {len(played) - 1} of its own episodes", PURPLE, "^")
        dots(left, axis.of(played[-1]), floats(played[-1]["task_returns"]), look)
    for right in axes[1:]:
        for name, places in axis.places.items():
            dots(right, places, floats(results["tasks"][name]["error"]), looks(axis.places)[name])
        log_y(right)

    x = axis.parameter or "distance from the training range, in range widths"
    titles = f"{results['env']}: return ({next(iter(rows.values()))['planner']})", "Model error, one step ahead"
    for ax, title, y in zip(axes, titles, ("return", "mean squared error"), strict=False):
        shade_training(ax, axis)
        if axis.polar:
            label(ax, title, f"{x}; the radius is the {y}")
        else:
            label(ax, title, x, y)
    legend(figure, columns=4 if len(played) > 1 else 3)
    return figure


def shade_training(ax: Any, axis: TaskAxis) -> None:
    """Call it last: it keeps the limits that the data has set."""
    bottom, top = ax.get_ylim()
    if ax.name == "polar":  # room in the middle, or the lowest values would all fall on one point
        bottom = bottom * (bottom / top) ** 0.3 if ax.get_yscale() == "log" else bottom - 0.15 * (top - bottom)
    for low, high in axis.train:
        # The thick edge keeps a range of one value visible.
        style = {"color": SHADE, "linewidth": 14 if low == high else 0, "zorder": 0, "label": "training range"}
        if ax.name == "polar":
            ax.fill_between(np.linspace(low, high, 90), bottom, top, **style)
        else:
            ax.axvspan(low, high, **style)
    ax.set_ylim(bottom, top)
    if ax.name == "polar":
        ax.set_thetalim(0, tau)
        ax.set_rlabel_position(67.5)
    elif axis.parameter is None:
        ax.set_xlim(left=axis.train[0][0])


def _references(ax: Axes, axis: TaskAxis, rows: Sequence[Results]) -> None:
    x = np.concatenate([axis.of(row) for row in rows])
    agent, oracle, random = (
        np.concatenate([floats(row[key]) for row in rows])
        for key in ("task_returns", "task_oracle_returns", "task_random_returns")
    )
    if axis.parameter is None:
        # Tasks at one distance differ in other ways, so a curve through them would be noise.
        ax.vlines(x, agent, oracle, color=GREY, linewidth=0.6, alpha=0.6)
        ax.plot(x, oracle, "_", color=INK, markersize=9, markeredgewidth=1.5, label="oracle")
        ax.plot(x, random, "x", color=GREY, markersize=4, label="random actions")
        return
    order = np.argsort(x)
    for low, high in (*axis.train, *axis.ood):  # no line across a gap in which nothing was measured
        part = order[(x[order] >= low - 1e-5) & (x[order] <= high + 1e-5)]
        ax.plot(x[part], oracle[part], marker=".", markersize=4, label="oracle", **ORACLE)
        ax.plot(x[part], random[part], marker=".", markersize=3, label="random actions", **RANDOM)
