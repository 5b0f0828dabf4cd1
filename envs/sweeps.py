"""Where a sweep goes: the values of one parameter, while the others stay at their baseline."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .family import Family, FamilyError, Intervals, Parameter, Split
from .tasks import check_intervals, check_names, merged, nominal_value

REACH = 0.75  # beyond each end of the training range, in its widths
OUTSIDE = 0.6  # the share of a sweep's steps that lie beyond the training range


class Line(NamedTuple):
    """One parameter's part of a sweep."""

    values: list[float]
    baseline: float
    """Its nominal value, or else the nearest that was trained on."""
    trained: list[tuple[float, float]]
    is_log: bool

    def in_range(self, value: float) -> bool:
        return any(low <= value <= high for low, high in self.trained)


def sweep_line(family: Family, split: Split, name: str, points: int, ends: tuple[float, float] | None = None) -> Line:
    """About `points` values: evenly between `ends`, or else from well below the training range to well above it."""
    check_names(family, [name])
    parameter, train = family.parameters[name], np.array(split.train[name], float)
    tested = np.ravel(merged([box for boxes in split.test_ranges.values() for box in boxes]).get(name, []))
    are_points = bool((train[:, 0] == train[:, 1]).all())
    is_index = are_points and not parameter.scale and not (np.append(train, tested) % 1).any()  # such as a joint's
    low, high, baseline = train.min(), train.max(), baseline_value(parameter, split.train[name])
    trained = [(low, high)] if are_points and not is_index else [*map(tuple, train.tolist())]
    spaced: Callable[..., np.ndarray] = np.geomspace if parameter.scale else np.linspace

    if ends:
        check_intervals(name, parameter, [ends])
        values = spaced(*ends, points) if ends[0] < ends[1] else np.array(ends[:1])
        if is_index:
            values = values.round().clip(np.ceil(ends[0]), np.floor(ends[1]))
            if np.ceil(ends[0]) > ends[1]:
                raise FamilyError(f"{name} is a whole number, and none lies from {ends[0]:g} to {ends[1]:g}")
    else:
        first, last = _reach(parameter, low, high, tested)
        outside = max(1, round(OUTSIDE * (points // 2)))
        inside = points // 2 - outside
        within = [*_steps(spaced, baseline, low, inside), *_steps(spaced, baseline, high, inside)]
        beyond = np.array([*_steps(spaced, low, first, outside), *_steps(spaced, high, last, outside)])
        values = np.array([baseline, *within, *beyond])
        if is_index:
            values = np.concatenate([train[:, 0], tested, beyond.round().clip(np.ceil(first), np.floor(last))])
    return Line(
        (np.unique(values) + 0.0).tolist(), baseline, [(float(a), float(b)) for a, b in trained], parameter.scale
    )


def baseline_value(parameter: Parameter, train: Intervals) -> float:
    nominal = nominal_value(parameter, train)
    return float(min((min(max(nominal, low), high) for low, high in train), key=lambda value: abs(value - nominal)))


def _steps(spaced: Callable[..., np.ndarray], start: float, end: float, count: int) -> list[float]:
    return [] if start == end else spaced(start, end, count + 1)[1:].tolist()


def _reach(parameter: Parameter, low: float, high: float, tested: np.ndarray) -> tuple[float, float]:
    """At least as far as the test ranges go."""
    if parameter.scale:
        factor = (high / low) ** REACH if low < high else 2
        first, last = low / factor, high * factor
    else:
        margin = REACH * (high - low or abs(low) or 1)
        # A quantity of one sign, such as a mass, may mean nothing with the other.
        first = max(low - margin, low / 4) if low > 0 else low - margin
        last = min(high + margin, high / 4) if high < 0 else high + margin
    floor, ceiling = parameter.bounds
    return max(floor, min([first, *tested])), min(ceiling, max([last, *tested]))
