"""Figures of what the model believes and how well it predicts."""

import numpy as np
from matplotlib.figure import Figure

from .drawing import (
    GREY,
    HALF,
    INK,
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
from .task_axis import shade_training, task_axis

TRAINING = Look("training tasks", GREY, "P")
ROLLOUT_COLUMNS = 4


def task_space_figure(results: Results) -> Figure | None:
    """The first two task coordinates; and the first against the true parameter, where that is one number."""
    if results["model_free"]:
        return None
    shown = {"train": TRAINING} | looks([name for name, some in results["tasks"].items() if "coordinates" in some])
    axis, size = task_axis(results) if results["rows"] else None, len(results["tasks"]["train"]["coordinates"][0])
    points = {name: floats([x or [None] * size for x in results["tasks"][name]["coordinates"]]) for name in shown}
    figure, axes = panels(WIDE, 3.8, columns=2 if axis else 1)

    for height, (name, look) in enumerate(shown.items()):
        own = points[name]
        dots(axes[0], own[:, 0], own[:, 1] if size > 1 else np.full(len(own), -height), look)
    if size == 1:
        axes[0].set(yticks=-np.arange(len(shown)), yticklabels=list(shown), ylim=(0.5 - len(shown), 0.5))
    label(axes[0], "Learned task space", f"coordinate 1 of {size}", f"coordinate 2 of {size}" if size > 1 else "")

    if axis:
        for name, places in axis.places.items():
            seen = points[name][:, 0] if axis.parameter else floats(results["tasks"][name]["novelty_distance"])
            dots(axes[1], places, seen, shown[name])
        shade_training(axes[1], axis)
        x = f"true {axis.parameter}" if axis.parameter else "true distance from the training range"
        y = "coordinate 1" if axis.parameter else "inferred distance"
        label(axes[1], "Against the truth", x, y)
    legend(figure, columns=5)
    return figure


def behaviour_figure(results: Results) -> Figure | None:
    if not results["representation"]:
        return None
    figure, (ax,) = panels(WIDE, 4.2)
    points = {name: np.pad(floats(some), ((0, 0), (0, 1))) for name, some in results["representation"]["map"].items()}
    ax.plot(*np.stack(list(points.values())).transpose(2, 0, 1)[:2], color=GREY, linewidth=0.7)
    for name, own in points.items():
        dots(ax, own[:, 0], own[:, 1], looks(points)[name])
    ax.set_aspect("equal", adjustable="datalim")
    label(ax, "The encoder's z under two kinds of context", "principal component 1", "principal component 2")
    legend(figure, columns=2)
    return figure


def rollout_figure(results: Results) -> Figure | None:
    # `behavior_ood` has the tasks of `iid`, and would nearly repeat its row.
    names = [name for name in conditions(results["model"]) if name != "behavior_ood"]
    if not names:
        return None
    paths = {name: {key: floats(path) for key, path in results["model"][name]["rollout"].items()} for name in names}
    every = np.concatenate([path["true"] for path in paths.values()])
    moving = np.flatnonzero(np.ptp(every, axis=0) > 0) if np.ptp(every, axis=0).any() else np.arange(every.shape[1])
    # Evenly spaced, so that neither the best nor the worst columns are picked.
    columns = moving[np.linspace(0, len(moving) - 1, min(ROLLOUT_COLUMNS, len(moving))).round().astype(int)]
    titles = results["obs_names"] or [f"observation {column}" for column in range(every.shape[1])]
    figure, axes = panels(WIDE, 0.9 + 1.8 * len(names), len(columns), len(names))
    for index, ax in enumerate(axes):
        name, column = names[index // len(columns)], columns[index % len(columns)]
        true, predicted = paths[name]["true"][:, column], paths[name]["predicted"][:, column]
        steps = np.arange(1, len(true) + 1)
        ax.plot(steps, true, color=INK, linewidth=1.2, label="true")
        ax.plot(steps, predicted, "--", color=looks(names)[name].colour, label=f"predicted, {name}")
        ax.locator_params(nbins=4)
        label(
            ax,
            titles[column] if name == names[0] else "",
            "steps ahead" if name == names[-1] else "",
            name if column == columns[0] else "",
        )
    legend(figure, columns=3)
    return figure


def multi_step_figure(results: Results) -> Figure | None:
    if not results["model"]:
        return None
    figure, (ax,) = panels(HALF, 3.9)
    for name in conditions(results["model"]):
        errors, look = results["model"][name]["multi_step_errors"], looks(results["model"])[name]
        horizons = [int(horizon) for horizon in errors]
        dots(ax, horizons, floats([*errors.values()]), look, joined=True)
        ax.set_xticks(horizons)
    log_y(ax)
    label(ax, "Error over many steps", "steps ahead", "mean squared error")
    legend(figure, columns=2)
    return figure


def context_figure(results: Results) -> Figure | None:
    curves = {name: results["model"][name]["context_errors"] for name in conditions(results["model"])}
    if not any(curves.values()):
        return None
    figure, (ax,) = panels(WIDE, 3.4)
    for name, look in looks(curves).items():
        dots(ax, range(len(curves[name])), floats([*curves[name].values()]), look, joined=True)
    lengths = max(curves.values(), key=len)
    ax.set_xticks(range(len(lengths)), lengths)
    log_y(ax)
    label(ax, "Error against the length of the context", "transitions of context", "mean squared error")
    legend(figure, columns=3)
    return figure


def warning_figure(results: Results) -> Figure | None:
    names = conditions(results["model"])
    if not names:
        return None
    figure, (ax,) = panels(HALF, 3.9)
    ticks = []
    for place, name in enumerate(names):
        scores = floats(results["tasks"][name]["novelty_score"])
        dots(ax, place + np.linspace(-0.2, 0.2, len(scores)), scores, looks(names)[name]._replace(label="_"))
        ticks.append(f"{name}\n{(scores > 1).sum()} of {np.isfinite(scores).sum()} warned")
    ax.axhline(1, color=INK, linewidth=1, linestyle="--", label="it warns above this line")
    ax.set(xticks=range(len(names)), xticklabels=ticks, xlim=(-0.5, len(names) - 0.5))
    ax.grid(False, axis="x")
    log_y(ax)
    auroc = results["warning_auroc"]
    label(ax, "The warning" + ("" if auroc is None else f": AUROC {auroc:.2f}"), y="novelty score")
    legend(figure, columns=1)
    return figure
