"""What a table's time column says: which rows are one step apart, and whether all logs share their rate."""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import binary_opening

from ..errors import MetamodelError

GAP, CROWDED = 1.5, 1 / 3  # times the usual step
TOLERANCE = 0.1  # between two rates that count as one
STRETCH, SHORTEST_STRETCH = 50, 4  # steps


class Pace(NamedTuple):
    """Of a stretch of rows."""

    place: str
    median: float
    mean: float
    error: float
    """Of the mean."""


def one_reading(times: np.ndarray) -> np.ndarray:
    """[rows] from the dates read day first and month first: the way that reads more of them, or else spans less."""
    ways = [(np.isnan(way).sum(), np.nansum(abs(np.diff(way))), index) for index, way in enumerate(times.T)]
    return times[:, min(ways)[2]]


def in_step(steps: np.ndarray, usual: float) -> np.ndarray:
    """One short step is jitter, but several in a row are another rate."""
    hurried = binary_opening(steps < usual / GAP, np.ones(SHORTEST_STRETCH))
    return (steps > CROWDED * usual) & (steps <= GAP * usual) & ~hurried


def stretches(steps: np.ndarray, same_episode: np.ndarray) -> list[np.ndarray]:
    """The places of runs of steps that are long enough to show a rate, and short enough to have only one."""
    forward = np.flatnonzero(same_episode & (steps > 0))
    episodes = np.split(forward, np.flatnonzero(np.diff(forward) > 1) + 1)
    long_enough = [rows for rows in episodes if len(rows) >= SHORTEST_STRETCH] or [forward]
    return [part for rows in long_enough for part in np.array_split(rows, len(rows) // STRETCH + 1) if len(part)]


def pace_of(place: str, steps: np.ndarray) -> Pace:
    median = float(np.median(steps))
    steps = steps[steps < 3 * median]  # the others are pauses
    return Pace(place, median, float(steps.mean()), float(steps.std() / np.sqrt(len(steps))))


def common_step(paces: list[Pace]) -> float:
    """The usual step, or 0 if there is none. A model has one time step, so logs at several are refused."""
    if not paces:
        return 0.0
    usual = sorted(paces, key=lambda pace: pace.median)[(len(paces) - 1) // 2]
    for pace in paces:
        # Jitter and rounding move the median, and lost rows the mean. Another rate moves both.
        difference = min(abs(pace.median - usual.median), abs(pace.mean - usual.mean))
        if difference > TOLERANCE * usual.median + 3 * np.hypot(pace.error, usual.error):
            raise MetamodelError(
                f"the logs are at different rates: the time step is {pace.median:.4g} from {pace.place}, but "
                f"{usual.median:.4g} from {usual.place}. Resample them to one rate"
            )
    return float(f"{usual.median:.6g}")


def check_time_step(source: str, step: float, learned: float) -> None:
    """Either is 0 if it is not known."""
    if step and learned and abs(step - learned) > TOLERANCE * learned:
        raise MetamodelError(f"{source} has a time step of {step:.4g}, but the model learned at {learned:.4g}")
