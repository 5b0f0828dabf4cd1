"""Figures of the returns earned in real test tasks."""

from itertools import cycle

import numpy as np
from matplotlib.figure import Figure

from .drawing import (
    COLOURS,
    INK,
    ORACLE,
    PURPLE,
    RANDOM,
    WIDE,
    Results,
    conditions,
    floats,
    label,
    legend,
    looks,
    panels,
)


def shown_rows(results: Results) -> dict[str, Results]:
    """Each condition's row for the default planner, or for another if that one was not scored."""
    rows = [row for row in results["rows"] if not row["condition"].startswith("few_shot")]
    planner = max(rows, key=lambda row: row["default"])["planner"]
    return {row["condition"]: row for row in rows if row["planner"] == planner}


def few_shot_rows(results: Results) -> list[Results]:
    """In order of episodes, with the default planner's first."""
    rows = [row for row in results["rows"] if row["condition"].startswith("few_shot_")]
    return sorted(rows, key=lambda row: (not row["default"], int(row["condition"].removeprefix("few_shot_"))))


def returns_figure(results: Results) -> Figure | None:
    names = conditions({row["condition"]: row for row in results["rows"]})
    if not names:
        return None
    figure, (ax,) = panels(WIDE, 3.4)
    ticks: dict[float, str] = {}
    for name in names:
        rows, look = [row for row in results["rows"] if row["condition"] == name], looks(names)[name]
        places = max(ticks, default=0) + 1.6 + np.arange(len(rows))
        for place, row in zip(places, rows, strict=True):
            returns = floats(row["task_returns"])
            spread = place + np.linspace(-0.2, 0.2, len(returns))
            ax.plot(spread, returns, look.marker, color=look.colour, markersize=3.5, alpha=0.45, markeredgewidth=0)
            mean = floats([row["return"]] * 2)
            ax.plot([place - 0.3, place + 0.3], mean, color=look.colour, linewidth=3)
            ticks[place] = row["planner"].replace(":", ":\n") + " *" * row["default"]
        span = [places[0] - 0.5, places[-1] + 0.5]
        ax.plot(span, floats([rows[0]["oracle_return"]] * 2), label="oracle", **ORACLE)
        ax.plot(span, floats([rows[0]["random_return"]] * 2), label="random actions", **RANDOM)
        ax.text(places.mean(), 1.02, name, transform=ax.get_xaxis_transform(), ha="center", weight="bold", color=INK)
    ax.set_xticks(list(ticks), list(ticks.values()), parse_math=False, usetex=False)
    ax.grid(False, axis="x")
    label(ax, y="return")
    legend(figure, columns=2)
    return figure


def few_shot_figure(results: Results) -> Figure | None:
    """None unless the agent played more than one episode in each task."""
    curves: dict[str, list[Results]] = {}
    for row in few_shot_rows(results):
        curves.setdefault(row["planner"], []).append(row)
    if max(map(len, curves.values()), default=0) < 2:
        return None
    (rows, *agents), (figure, (ax,)) = curves.values(), panels(WIDE, 3.2)
    for own, colour in zip(agents, cycle(COLOURS[1:])):
        ax.plot(floats([row["return"] for row in own]), "s-", color=colour, label=f" {own[0]['planner']}")
    episodes, first = range(len(rows)), rows[0]
    low, high = np.nanquantile(floats([row["task_returns"] for row in rows]), [0.25, 0.75], axis=1)
    ax.plot(episodes, floats([row["return"] for row in rows]), "^-", color=PURPLE, label="mean over tasks")
    ax.fill_between(episodes, low, high, color=PURPLE, alpha=0.2, linewidth=0, label="middle half of tasks")
    if promised := [(x, row["promised_return"]) for x, row in enumerate(rows) if row["promised_return"] is not None]:
        ax.plot(*floats(promised).T, "o:", color=PURPLE, markerfacecolor="none", label="promised by the model")
    if given := shown_rows(results).get(first["tasks"]):
        colour = looks(results["tasks"])[first["tasks"]].colour
        same_tasks = floats(given["task_returns"][: len(first["task_returns"])])
        ax.axhline(
            np.mean(same_tasks[np.isfinite(same_tasks)].tolist() or np.nan),
            color=colour,
            linestyle="--",
            label="given one episode of context",
        )
    ax.axhline(floats([first["oracle_return"]])[0], label="oracle", **ORACLE)
    ax.axhline(floats([first["random_return"]])[0], label="random actions", **RANDOM)
    ax.locator_params(axis="x", integer=True, nbins=10)
    title = f"{first['tasks']}, {len(first['task_returns'])} of its tasks ({first['planner']})"
    label(ax, title, "real episodes played before", "return")
    legend(figure, columns=3)
    return figure
