"""Where each test task lies, relative to the training range."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from .drawing import Results, conditions, floats, shade

Intervals = Sequence[Sequence[float]]


class TaskAxis(NamedTuple):
    """One number for each test task, and where training lies along it."""

    parameter: str | None
    """None if the number is the distance from the training range."""
    polar: bool
    """The parameter is an angle."""
    places: dict[str, np.ndarray]
    train: Intervals
    ood: Intervals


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


def shade_training(ax: Axes, axis: TaskAxis) -> None:
    for low, high in axis.train:
        shade(ax, low, high)
    if axis.parameter is None:
        ax.set_xlim(left=axis.train[0][0])
