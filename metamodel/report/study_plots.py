"""One family's figures in a study."""

from collections.abc import Sequence
from textwrap import shorten

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .drawing import COLOURS, INK, ORACLE, WIDE, label, legend, looks, panels
from .statistics import mean_over_seeds
from .study_cells import Group
from .task_axis import Intervals, TaskAxis, shade_training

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
                oracle = np.mean([row["oracle_return"] for row in rows])
                ax.plot([oracle] * 2, [place - 0.5, place + 0.5], "--", label="oracle", **ORACLE)
        names = [_name(group) if ax is axes[0] else "" for group in groups]
        ax.set_yticks(range(len(groups)), names, parse_math=False, usetex=False)
        ax.set_ylim(len(groups) - 0.5, -0.5)
        ax.locator_params("x", nbins=4)
        label(ax, condition, "return")
    legend(figure, columns=1)
    return figure


def curves_figure(groups: list[Group]) -> Figure | None:
    """Of the variants that were tested on the first one's tasks. A band is the range over runs."""
    groups = [group for group in groups if group.same_tasks(groups[0]).any()]
    if "task_ood" not in groups[0].conditions:
        return None
    axis = TaskAxis(**groups[0].results[0]["axis"])
    figure, (ax,) = panels(WIDE, 3.8 + 0.1 * len(groups))
    for condition in list(axis.places)[1:]:
        tasks = "iid" if condition == "behavior_ood" else condition
        for index, group in enumerate(groups):
            places = np.array([result["axis"]["places"][condition] for result in group.results])
            oracle = np.array([result["oracles"][tasks] for result in group.results])
            returns, colour = group.task_returns(condition), COLOURS[index % len(COLOURS)]
            for bins in _stretches(axis, places, axis.train if tasks == "iid" else axis.ood):
                x, by_run = [places[some].mean() for some in bins], [_run_means(returns, some) for some in bins]
                if not index:
                    ax.plot(x, [oracle[some].mean() for some in bins], "--", label="oracle", **ORACLE)
                style, name = ".-" if index < len(COLOURS) else "x:", f" {_name(group)}"  # "_name" would be dropped
                ax.plot(x, [returns[some].mean() for some in bins], style, color=colour, label=name)
                ax.fill_between(x, [*map(min, by_run)], [*map(max, by_run)], color=colour, alpha=0.12, linewidth=0)
    shade_training(ax, axis)
    label(ax, groups[0].family, axis.parameter or "distance from the training range, in range widths", "return")
    legend(figure, columns=3)
    return figure


def learning_figure(groups: list[Group]) -> Figure | None:
    if not (curves := [group for group in groups if len(group.episodes) > 1]):
        return None
    figure, (ax,) = panels(WIDE, 3.6)
    draw_learning(ax, curves, [group.variant for group in curves])
    legend(figure, columns=3)
    return figure


def draw_learning(ax: Axes, groups: list[Group], variants: Sequence[str]) -> None:
    """Of one family, coloured by their place in `variants`. A band is the range over runs."""
    for group in groups:
        colour = COLOURS[variants.index(group.variant) % len(COLOURS)]
        returns = [[row["return"] for row in group.rows(name)] for name in group.episodes]
        ax.plot([*map(np.mean, returns)], ".-", color=colour, label=f" {shorten(group.variant, 44, placeholder='…')}")
        ax.fill_between(range(len(returns)), [*map(min, returns)], [*map(max, returns)], color=colour, alpha=0.12, lw=0)
    oracle = np.mean([row["oracle_return"] for row in groups[0].rows(groups[0].episodes[-1])])
    ax.axhline(oracle, linestyle="--", label="oracle", **ORACLE)
    ax.locator_params(axis="x", integer=True)
    label(ax, groups[0].family, "real episodes played before", "return")


def _stretches(axis: TaskAxis, places: np.ndarray, intervals: Intervals) -> list[list[np.ndarray]]:
    """For each stretch that a line may run along, masks over places [runs, tasks]: the tasks behind each point."""
    order, rank = np.argsort(places, axis=None), np.arange(places.size).reshape(places.shape)
    if axis.parameter is None:
        stretches = [np.array_split(order, min(BINS, places.shape[1]))]
    else:
        parts = (order[abs(places.flat[order] - (a + b) / 2) <= (b - a) / 2 + 1e-3] for a, b in intervals)
        stretches = [np.array_split(part, -(-len(part) // len(places))) for part in parts if len(part)]
    return [[np.isin(rank, some) for some in bins] for bins in stretches]


def _run_means(returns: np.ndarray, chosen: np.ndarray) -> list[float]:
    return [own[some].mean() for own, some in zip(returns, chosen, strict=True) if some.any()]


def _name(group: Group) -> str:
    return shorten(group.variant, 44, placeholder="…") + " (seeds missing)" * bool(group.missing)
