"""What a table's time column says: which rows are one step apart, and whether all logs share their rate."""

import re
from typing import NamedTuple

import numpy as np
from scipy.ndimage import binary_opening

from ..errors import MetamodelError

GAP, CROWDED = 1.5, 1 / 3  # times the usual step
TOLERANCE = 0.1  # between two rates that count as one
STRETCH, SHORTEST_STRETCH = 50, 4  # steps
DAY = 86_400
SERIAL_DAYS = (32_874, 54_789)  # a spreadsheet's numbers for 1990 and 2050
ROUND_MINUTES = (2, 3, 5, 6, 10, 15, 20, 30, 60, 120, 180, 240, 360, 480, 720, 1440)


class Pace(NamedTuple):
    """Of a stretch of rows."""

    place: str
    median: float
    mean: float
    error: float
    """Of the mean."""


def one_reading(source: str, times: np.ndarray) -> np.ndarray:
    """[rows] from the dates read day first and month first: the way that reads more of them, or else spans less."""
    unread, steps = np.isnan(times).sum(0), np.nan_to_num(abs(np.diff(times, axis=0)))
    if unread[0] == unread[1] and len(steps) and np.ptp(np.median(steps, axis=0)) > DAY:
        raise MetamodelError(f"{source}: its dates may have the day or the month first. Write them as 2024-03-19")
    return times[:, np.lexsort((steps.sum(0), unread))[0]]


def check_not_dates(source: str, name: str, low: float, high: float, step: float) -> None:
    """Dates that are written as numbers would pass for seconds. `name` holds the column's unit, if it has one."""
    is_logged_by_the_clock = step * DAY < 80 or np.isclose(step * DAY / 60, ROUND_MINUTES, rtol=0.02).any()
    is_serial = SERIAL_DAYS[0] < low < high < SERIAL_DAYS[1] and is_logged_by_the_clock
    is_digits = all(re.fullmatch(r"20\d\d[01]\d[0-3]\d(\d{4}|\d{6})?", f"{end:.0f}") for end in (low, high))
    if (is_serial or is_digits) and not re.search(r"(\b|_)[mµun]?s(ec(ond)?s?)?\b", name, re.IGNORECASE):
        raise MetamodelError(
            f"{source}: the times start at {low:.14g}, which may be a date written as a number, as by a spreadsheet. "
            "Save them as 2024-03-19 14:05:09 or, if they are seconds, call the column time_s"
        )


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
