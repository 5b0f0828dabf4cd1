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
    first, last = ends or _reach(parameter, low, high, tested)
    if is_index and np.ceil(first) > last:
        raise FamilyError(f"{name} is a whole number, and none lies from {first:g} to {last:g}")
    if is_index:
        values = np.linspace(np.ceil(first), np.floor(last), points).round()
        if not ends:  # between the training values, an index may mean nothing
            nearest = train[np.abs(values[:, None] - train[:, 0]).argmin(1), 0]
            values = np.append(np.where((low < values) & (values < high), nearest, values), baseline)
    elif ends:
        values = spaced(first, last, points if first < last else 1)
    else:
        outside = max(1, round(OUTSIDE * (points // 2)))
        legs = [(baseline, low), (baseline, high), (low, first), (high, last)]
        counts = [points // 2 - outside] * 2 + [outside] * 2
        steps = (spaced(start, end, n + 1)[1:] for (start, end), n in zip(legs, counts, strict=True) if start != end)
        values = np.concatenate([[baseline], *steps])
    distinct = np.unique(values) + 0.0  # with no -0
    return Line(distinct.tolist(), baseline, [(float(a), float(b)) for a, b in trained], parameter.scale)


def baseline_value(parameter: Parameter, train: Intervals) -> float:
    nominal = nominal_value(parameter, train)
    return float(min((min(max(nominal, low), high) for low, high in train), key=lambda value: abs(value - nominal)))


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
