"""One family's figures in a study."""

from textwrap import shorten

import numpy as np
from matplotlib.figure import Figure

from .drawing import BLUE, GREEN, GREY, INK, ORACLE, PURPLE, RED, WIDE, label, legend, looks, panels
from .extrapolation import Intervals, TaskAxis, shade_training
from .statistics import mean_over_seeds
from .study_cells import Group

COLOURS = (RED, BLUE, GREEN, PURPLE, "#e69f00", "#56b4e9", GREY)
BINS = 4  # for each set of tasks, where they lie at a distance and not along one parameter


def intervals_figure(groups: list[Group]) -> Figure:
    conditions = looks({name for group in groups for name in group.conditions})
    figure, axes = panels(WIDE, 1.3 + 0.3 * len(groups), columns=len(conditions))
    for ax, condition in zip(axes, conditions, strict=True):
        for place, group in enumerate(groups):
            if rows := group.rows(condition):
                mean, low, high = mean_over_seeds(returns := [row["return"] for row in rows])
                ax.plot([low, high], [place] * 2, color=conditions[condition].colour, linewidth=6, alpha=0.3)
                ax.plot(returns, [place] * len(rows), ".", color=conditions[condition].colour, label="_one seed")
                ax.plot(mean, place, "|", color=INK, markersize=11)
                ax.plot([rows[0]["oracle_return"]] * 2, [place - 0.5, place + 0.5], "--", label="oracle", **ORACLE)
        names = [_name(group) if ax is axes[0] else "" for group in groups]
        ax.set_yticks(range(len(groups)), names, parse_math=False, usetex=False)
        ax.set_ylim(len(groups) - 0.5, -0.5)
        ax.locator_params("x", nbins=4)
        label(ax, condition, "return")
    legend(figure, columns=1)
    return figure


def curves_figure(groups: list[Group]) -> Figure | None:
    """Of the variants that were tested on the first one's tasks."""
    groups = [group for group in groups if group.has_tasks_of(groups[0])]
    if "task_ood" not in groups[0].conditions:
        return None
    result = groups[0].results[0]
    axis = TaskAxis(**result["axis"])._replace(polar=False)
    figure, (ax,) = panels(WIDE, 3.8 + 0.1 * len(groups))
    for condition in list(axis.places)[1:]:
        tasks = "iid" if condition == "behavior_ood" else condition
        places = np.array(axis.places[condition])
        for bins in _stretches(axis, places, axis.train if tasks == "iid" else axis.ood):
            x = [places[some].mean() for some in bins]
            oracle = np.array(result["oracles"][tasks])
            ax.plot(x, [oracle[some].mean() for some in bins], "--", label="oracle", **ORACLE)
            for index, group in enumerate(groups):
                returns, colour = group.task_returns(condition), COLOURS[index % len(COLOURS)]
                seeds = np.array([returns[:, some].mean(1) for some in bins])
                style = ".-" if index < len(COLOURS) else "x:"
                ax.plot(x, seeds.mean(1), style, color=colour, label=f" {_name(group)}")  # "_name" would be dropped
                ax.fill_between(x, seeds.min(1), seeds.max(1), color=colour, alpha=0.12, linewidth=0)
    shade_training(ax, axis)
    label(ax, groups[0].family, axis.parameter or "distance from the training range, in range widths", "return")
    legend(figure, columns=3)
    return figure


def _stretches(axis: TaskAxis, places: np.ndarray, intervals: Intervals) -> list[list[np.ndarray]]:
    """For each stretch that a line may run along, the tasks behind each of its points."""
    order = np.argsort(places)
    if axis.parameter is None:
        return [np.array_split(order, min(BINS, len(order)))]
    parts = (order[(places[order] >= low - 1e-3) & (places[order] <= high + 1e-3)] for low, high in intervals)
    return [list(part[:, None]) for part in parts if len(part)]


def _name(group: Group) -> str:
    return shorten(group.variant, 44, placeholder="…") + " (seeds missing)" * bool(group.missing)
