"""Draw tasks from a split, check a split, and measure how far a task lies from its training range."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from math import isfinite, tau

import numpy as np
from numpy.typing import ArrayLike

from .family import Box, Family, FamilyError, Intervals, Parameter, Split


def draw_tasks(family: Family, split: Split, count: int, rng: np.random.Generator, within: str = "train") -> np.ndarray:
    """[count, numbers] task vectors from the test range named `within`, or else from the training range.

    Each number is stratified and a range's alternatives take turns, so few tasks still cover their range.
    """
    boxes, columns = split.test_ranges.get(within, []), []
    for name, parameter in family.parameters.items():
        values = _draw(parameter, split.train[name], count, split.tied, rng)
        for turn, box in enumerate(boxes):
            if name in box:
                rows = slice(turn, None, len(boxes))
                values[rows] = _draw(parameter, box[name], len(values[rows]), split.tied, rng)
        columns.append(values)
    return np.concatenate(columns, axis=1)


def _draw(parameter: Parameter, intervals: Intervals, count: int, tied: bool, rng: np.random.Generator) -> np.ndarray:
    low, high = parameter.on_axis(np.array(intervals, dtype=float)).T
    weight = high - low if (high > low).any() else np.ones_like(low)
    edges = np.concatenate([[0], np.cumsum(weight / weight.sum())])
    strata = rng.permuted(np.tile(np.arange(count)[:, None], 1 if tied else parameter.size), axis=0)
    quantile = (strata + rng.random(strata.shape)) / max(count, 1)
    part = np.minimum(np.searchsorted(edges, quantile, side="right") - 1, len(low) - 1)
    values = low[part] + (high - low)[part] * (quantile - edges[part]) / np.diff(edges)[part]
    return np.broadcast_to(np.exp(values) if parameter.scale else values, (count, parameter.size)).copy()


def named_task(family: Family, split: Split, values: Mapping[str, ArrayLike]) -> np.ndarray:
    """The vector of a task given by name. One number sets all of a parameter's elements, and the rest are nominal."""
    check_names(family, values)
    parts = []
    for name, parameter in family.parameters.items():
        given = np.asarray(values.get(name, nominal_value(parameter, split.train[name]))).ravel()
        if given.dtype.kind not in "iuf" or len(given) not in (1, parameter.size):
            many = f" or {parameter.size}" * (parameter.size > 1)
            raise FamilyError(f"{name} takes one number{many}, not {values[name]!r}")
        check_intervals(name, parameter, [(given.min(), given.max())])
        parts.append(np.broadcast_to(given, parameter.size))
    return np.concatenate(parts, dtype=float)


def nominal_value(parameter: Parameter, train: Intervals) -> float:
    if parameter.nominal is not None:
        return parameter.nominal
    low, high = float(np.min(train)), float(np.max(train))
    if parameter.scale:
        return 1.0 if low <= 1 <= high else (low * high) ** 0.5
    return (low + high) / 2


def task_text(family: Family, task: np.ndarray) -> str:
    """Such as `mass 0.3 to 2.1, goal 0.5`: of a parameter with several elements, the least and the greatest."""
    ends = {name: dict.fromkeys(f"{end:.3g}" for end in (x.min(), x.max())) for name, x in family.unpack(task).items()}
    return ", ".join(f"{name} {' to '.join(some)}" for name, some in ends.items())


def distance_from_training(family: Family, split: Split, tasks: np.ndarray) -> np.ndarray:
    """How far each task's farthest number lies outside the training range, in range widths; negative inside."""
    farthest = np.full(len(tasks), -np.inf)
    for name, values in family.unpack(tasks).items():
        parameter = family.parameters[name]
        low, high = parameter.on_axis(np.array(split.train[name], dtype=float)).T
        offset = parameter.on_axis(values)[..., None] - (low + high) / 2
        if parameter.angle:
            offset = (offset + tau / 2) % tau - tau / 2
        outside = (np.abs(offset) - (high - low) / 2).min(axis=-1) / ((high.max() - low.min()) or 1.0)
        farthest = np.maximum(farthest, outside.max(axis=-1))
    return farthest


def check_split(family: Family, split: Split) -> None:
    if missing := family.parameters.keys() - split.train.keys():
        raise FamilyError(f"no training range for {', '.join(sorted(missing))}")
    if unfit := [name for name in split.further if not (isinstance(name, str) and f"_{name}".isidentifier() and name)]:
        raise FamilyError(f"a test range's name may hold only letters, digits and underscores, unlike {unfit[0]!r}")
    moved = [item for boxes in split.test_ranges.values() for box in boxes for item in box.items()]
    for name, intervals in [*split.train.items(), *moved]:
        check_names(family, [name])
        check_intervals(name, family.parameters[name], intervals)
    for name, intervals in moved:
        for (low, high), (ood_low, ood_high) in product(split.train[name], intervals):
            # Intervals may touch at an end, which is never drawn; a single value is.
            points = low == high == ood_low == ood_high or low < ood_low == ood_high < high
            if points or (ood_low < high and low < ood_high):
                raise FamilyError(
                    f"{name}: the OOD range [{ood_low:g}, {ood_high:g}] overlaps the training range [{low:g}, {high:g}]"
                )


def check_names(family: Family, names: Iterable[str]) -> None:
    if unknown := [name for name in names if name not in family.parameters]:
        raise FamilyError(f"unknown task parameter {unknown[0]!r}; this family has {', '.join(family.parameters)}")


def check_intervals(name: str, parameter: Parameter, intervals: Intervals) -> None:
    floor, ceiling = parameter.bounds
    if not len(intervals) or any(np.shape(interval) != (2,) for interval in intervals):
        raise FamilyError(f"{name}: give a list of one or more [low, high] intervals")
    for low, high in intervals:
        if not (isfinite(low) and isfinite(high) and low <= high):
            raise FamilyError(f"{name}: [{low:g}, {high:g}] is not a finite interval from low to high")
        if parameter.scale and low <= 0:
            raise FamilyError(f"{name} is a factor and must be above 0, not {low:g}")
        if low < floor or high > ceiling + 1e-3 * parameter.angle:  # 2 pi may be rounded up
            raise FamilyError(f"{name} must lie within [{floor:g}, {ceiling:.4g}], not [{low:g}, {high:g}]")
    if len({low == high for low, high in intervals}) > 1:
        raise FamilyError(f"{name}: single values mixed with intervals would never be drawn; use one kind")


def merged(boxes: Sequence[Box]) -> Box:
    """Each parameter's intervals in any of a test range's alternatives."""
    names = dict.fromkeys(name for box in boxes for name in box)
    return {name: sorted({tuple(interval) for box in boxes for interval in box.get(name, ())}) for name in names}
