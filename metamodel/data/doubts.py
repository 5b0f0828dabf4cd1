"""What reading had to guess or lost. Each guess is made only on clear evidence, and each is reported."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ..errors import MetamodelError
from .logs import Logs

CHECKED_ROWS = 10_000


class ReadingWarning(UserWarning):
    def __init__(self, source: str, doubt: str = "") -> None:
        super().__init__(f"{source}: {doubt}" if doubt else source)
        self.source, self.doubt = source, doubt


def doubt(source: object, text: str) -> None:
    warnings.warn(ReadingWarning(str(source), text), stacklevel=2)


@contextmanager
def noting_doubts() -> Iterator[list[str]]:
    """On the way out, the list has each distinct doubt once, however many tasks raised it."""
    notes: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ReadingWarning)
        yield notes
    sources: dict[str, list[str]] = {}
    for each in caught:
        if isinstance(each.message, ReadingWarning):
            sources.setdefault(each.message.doubt, []).append(each.message.source)
        else:
            warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
    notes += [f"{first}{f' and {len(more)} more' * bool(more)}: {text}" for text, (first, *more) in sources.items()]


def summary(logs: Logs) -> str:
    lengths, ended = logs.episodes[1].tolist(), int(logs.data.terminated.sum())
    tasks = "1 task" if logs.task_count == 1 else f"{logs.task_count:,} tasks"
    parts = [
        f"{tasks}, {logs.data.size:,} transitions, "
        f"{len(lengths):,} episodes of {min(lengths):,} to {max(lengths):,} steps, {ended:,} of them terminated"
    ]
    if logs.exogenous:
        parts.append(f"{logs.widths[0] - logs.exogenous} observed and {logs.exogenous} exogenous columns")
    if not logs.has_rewards:
        parts.append("no rewards")
    return "; ".join(parts)


def check_rounding(label: str, given: np.ndarray, names: Sequence[str] = ()) -> None:
    """A large offset, as on a map's grid or a clock, leaves float32 too few digits for the changes."""
    if given.dtype.itemsize < 4 or given.dtype == np.float32:
        return
    given = given.reshape(len(given), -1)[:CHECKED_ROWS].astype(float)
    given = given[(abs(given) <= np.finfo(np.float32).max).all(1)]
    if len(given) < 2:
        return
    error, change = np.median(abs(given.astype(np.float32) - given), axis=0), abs(np.diff(given, axis=0)).mean(0)
    # Below the last bound, what is lost is the jitter of a column that stands still.
    for column in np.flatnonzero((error > 0.05 * change) & (change > 0) & (error > 1e-4)).tolist():
        raise MetamodelError(
            f"{label}: column {names[column] if names else column} lies near {given[0, column]:.7g} and changes by "
            f"{change[column]:.2g} a step, which float32 cannot hold. Subtract its offset first"
        )


def check_episodes(source: str, logs: Logs) -> None:
    lengths = logs.episodes[1]
    if lengths.median() == 1 and not logs.data.terminated.float().mean() > 0.5:
        doubt(source, "few rows start where another ends, so most are read as episodes of one step")
    elif (
        len(lengths) > logs.task_count
        and lengths.min() == lengths.max() > 1
        and logs.data.terminated.sum() == len(lengths)
    ):
        doubt(source, "every episode is terminated after the same number of steps; flag a time limit as truncated")
