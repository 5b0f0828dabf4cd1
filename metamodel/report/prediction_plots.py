"""How well a model predicted some logs, beside the baselines, as figures."""

import numpy as np
from matplotlib.figure import Figure

from .drawing import BLUE, GREEN, GREY, INK, RED, WIDE, Look, dots, floats, label, legend, log_y, panels
from .prediction_tables import PREDICTORS, Scores, predictors, relative

LOOKS = dict(zip(PREDICTORS, map(Look, PREDICTORS.values(), (BLUE, GREY, RED, GREEN, INK), "osvD^"), strict=True))
PLOTTED_COLUMNS = 4


def paths_figure(scores: Scores) -> Figure:
    tasks, count = _detailed(scores), len(scores["columns"])
    # Evenly spaced, so that neither the best nor the worst columns are picked.
    columns = np.linspace(0, count - 1, min(PLOTTED_COLUMNS, count)).round().astype(int)
    figure, axes = panels(WIDE, 0.9 + 1.9 * len(tasks), len(columns), len(tasks))
    for index, ax in enumerate(axes):
        row, column = index // len(columns), columns[index % len(columns)]
        name, own = list(tasks.items())[row]
        paths = {key: floats(path)[..., column] for key, path in own["rollouts"].items()}
        steps = 1 + np.arange(paths["true"].size).reshape(paths["true"].shape)
        ax.plot(steps.ravel(), paths["true"].ravel(), color=INK, linewidth=1, label="real")
        for x, mean, low, high in zip(steps, paths["mean"], paths["low"], paths["high"], strict=True):
            ax.plot(x, mean, color=BLUE, linewidth=1.2, label="predicted")
            ax.fill_between(x, low, high, color=BLUE, alpha=0.18, linewidth=0, label="90% band")
        ax.locator_params(nbins=4)
        label(ax, scores["columns"][column] * (row == 0), "step" * (row == len(tasks) - 1), name * int(column == 0))
    legend(figure, columns=3)
    return figure


def errors_figure(scores: Scores) -> Figure:
    tasks = _detailed(scores)
    figure, axes = panels(WIDE, 0.9 + 2.2 * len(tasks), 2, len(tasks))
    kinds = {"rms": "steps ahead", "rms_by_context": f"transitions of context, at a horizon of {scores['horizon']}"}
    panel = iter(axes)
    for name, own in tasks.items():
        for kind, x in kinds.items():
            ax, curve = next(panel), own[kind]
            for key in predictors(scores):
                errors = [relative(scores, at[key]) for at in curve.values()]
                dots(ax, range(len(curve)), errors, LOOKS[key], joined=True)
            ax.set_xticks(range(len(curve)), list(curve))
            log_y(ax)
            label(ax, name, x, "error over spread")
    legend(figure, columns=5)
    return figure


def _detailed(scores: Scores) -> dict[str, Scores]:
    return {name: own for name, own in scores["tasks"].items() if "rollouts" in own}
