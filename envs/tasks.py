"""Draw tasks from a split, check a split, and measure how far a task lies from its training range."""

from collections.abc import Sequence
from itertools import product
from math import isfinite, tau

import numpy as np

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
        if name not in family.parameters:
            raise FamilyError(f"unknown task parameter {name!r}; this family has {', '.join(family.parameters)}")
        _check_intervals(name, family.parameters[name], intervals)
    for name, intervals in moved:
        for (low, high), (ood_low, ood_high) in product(split.train[name], intervals):
            # Intervals may touch at an end, which is never drawn; a single value is.
            points = low == high == ood_low == ood_high or low < ood_low == ood_high < high
            if points or (ood_low < high and low < ood_high):
                raise FamilyError(
                    f"{name}: the OOD range [{ood_low:g}, {ood_high:g}] overlaps the training range [{low:g}, {high:g}]"
                )


def _check_intervals(name: str, parameter: Parameter, intervals: Intervals) -> None:
    floor, ceiling = (0, tau + 1e-3) if parameter.angle else parameter.limits
    if not len(intervals) or any(np.shape(interval) != (2,) for interval in intervals):
        raise FamilyError(f"{name}: give a list of one or more [low, high] intervals")
    for low, high in intervals:
        if not (isfinite(low) and isfinite(high) and low <= high):
            raise FamilyError(f"{name}: [{low:g}, {high:g}] is not a finite interval from low to high")
        if parameter.scale and low <= 0:
            raise FamilyError(f"{name} is a factor and must be above 0, not {low:g}")
        if low < floor or high > ceiling:
            raise FamilyError(f"{name} must lie within [{floor:g}, {ceiling:.4g}], not [{low:g}, {high:g}]")
    if len({low == high for low, high in intervals}) > 1:
        raise FamilyError(f"{name}: single values mixed with intervals would never be drawn; use one kind")


def merged(boxes: Sequence[Box]) -> Box:
    """Each parameter's intervals in any of a test range's alternatives."""
    names = dict.fromkeys(name for box in boxes for name in box)
    return {name: sorted({tuple(interval) for box in boxes for interval in box.get(name, ())}) for name in names}
