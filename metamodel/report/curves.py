"""Learning curves, from `metrics.jsonl`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from .drawing import BLUE, GREY, WIDE, floats, label, log_y, panels

Metrics = Sequence[Mapping[str, Any]]


class Curve(NamedTuple):
    stage: str
    title: str
    x: str
    y: str
    lines: dict[str, str]  # a metric's key -> its name in the legend
    log: bool = False


CURVES = (
    Curve("data", "Data", "transitions logged", "return of logged episodes", {"return": ""}),
    Curve(
        "model",
        "Model",
        "updates",
        "held-out error",
        {"held_out_error": "own context", "wrong_task_error": "another task's"},
        log=True,
    ),
    Curve("encoder", "Encoder", "updates", "loss", {"loss": ""}),
    Curve("transformer", "Transformer", "updates", "loss", {"loss": ""}, log=True),
    Curve("macaw", "MACAW", "updates", "outer loss", {"loss": ""}, log=True),
    Curve("actor-critic", "Model-free critic", "updates", "loss", {"critic_loss": ""}, log=True),
    Curve("imagination", "Critic", "updates", "loss", {"critic_loss": ""}, log=True),
    Curve("imagination", "Policy", "updates", "return in training tasks", {"training_return": ""}),
)


def learning_figure(metrics: Metrics) -> Figure | None:
    def points(curve: Curve, key: str) -> list[tuple[int, float]]:
        return [(e["step"], e[key]) for e in metrics if e["stage"] == curve.stage and e.get(key) is not None]

    curves = [curve for curve in CURVES if any(points(curve, key) for key in curve.lines)]
    if not curves:
        return None
    figure, axes = panels(WIDE, 2.8, columns=len(curves))
    for ax, curve in zip(axes, curves, strict=True):
        for (key, name), colour in zip(curve.lines.items(), (BLUE, GREY), strict=False):
            ax.plot(*floats(points(curve, key)).reshape(-1, 2).T, ".-", color=colour, markersize=4, label=name)
        if curve.log:
            log_y(ax)
        if len(curve.lines) > 1:
            ax.legend(frameon=False, fontsize=9, handlelength=1)
        ax.set_xlim(left=0)
        ax.locator_params(axis="x", nbins=4)
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
        label(ax, curve.title, curve.x, curve.y)
    return figure
