"""Leave out the steps that hold a plain glitch.

A value is suspect if it is one of very few in its column that stand far clear of all the rest. A true event recurs, or
shows in another column too. A glitch does neither. Sizes count only beside the column's others, so units play no part.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from .doubts import doubt
from .logs import Transitions
from .order import chained_order, jumps

# What buses and loggers write when they have no reading.
FILL_VALUES = (9999, 99999, 999999, 2**15 - 1, 2**15, 2**16 - 1, 2**31, 2**32)
UNUSABLE = 1e19  # float32 cannot hold its square
FULL_TURNS = (2 * np.pi, 360)
FEW_ROWS = 5  # the longest that a sensor drops out
LEAST_ROWS = 16  # fewer do not show what is ordinary
SPIKE = 10  # times the largest ordinary leap out and back
FAR_READING, FAR_COMMAND = 20, 5  # times the largest ordinary distance from the median
ABRUPT = 5  # times the changes just before
RESPONSE_STEPS = 20  # within which a command shows


class Glitch(NamedTuple):
    row: int
    """Which holds it."""
    field: str
    column: int
    value: float


def without_glitches(source: str, rows: Transitions, place: Callable[[Glitch], str] | None = None) -> Transitions:
    return without_rows(rows, glitchy_rows(source, rows, place))


def glitchy_rows(source: str, rows: Transitions, place: Callable[[Glitch], str] | None = None) -> torch.Tensor:
    """[N] whether each row, in any order, holds a glitch, with a warning. `place` says where one lies in a table."""
    dropped = torch.zeros_like(rows.terminated)
    if glitches := find_glitches(rows):
        dropped[[glitch.row for glitch in glitches]] = True
        first = min(glitches, key=lambda glitch: (glitch.field == "next_obs", glitch.row))
        where = place(first) if place else array_place(source, first)
        doubt(where, f"{first.value:g} is a glitch; steps left out for glitches: {int(dropped.sum()):,}")
    return dropped


def without_rows(rows: Transitions, dropped: torch.Tensor) -> Transitions:
    """Each episode is truncated before a row that is dropped."""
    if not dropped.any():
        return rows
    cut = dropped.roll(-1) & ~rows.terminated
    cut[-1] = False
    return rows._replace(truncated=rows.truncated | cut).rows(~dropped)


def array_place(source: str, glitch: Glitch, rows: torch.Tensor | None = None) -> str:
    """`rows` has each row's number in the source, if some are gone already."""
    column = "" if glitch.field == "reward" else f", column {glitch.column}"
    return f"{source}: {glitch.field} at step {glitch.row if rows is None else int(rows[glitch.row])}{column}"


@np.errstate(over="ignore", invalid="ignore")
def find_glitches(rows: Transitions) -> list[Glitch]:
    if rows.size < LEAST_ROWS:
        return []
    obs, action, reward, next_obs, terminated, _ = (column.detach().cpu().numpy() for column in rows)
    path = _Path(obs, action, next_obs)
    glitches = []
    for column, readings in enumerate(path.readings.T):
        readings = readings.astype(float)
        for place in np.union1d(_spikes(readings, path.leaving >= 0), _far_values(readings, FAR_READING)):
            if _is_fill(readings[place]) or not path.confirms_reading(place, column):
                holders = {"next_obs": path.leaving[place - 1], "obs": path.leaving[place]}
                glitches += [Glitch(row, field, column, readings[place]) for field, row in holders.items() if row >= 0]
    for column, commands in enumerate(action.T):
        far = _far_values(commands.astype(float), FAR_COMMAND)
        if len(far) and not path.confirms_commands(far):
            glitches += [Glitch(row, "action", column, commands[row]) for row in far]
    # A bonus may be any number of times a running cost, so only a fill value in mid-episode is a glitch.
    known = np.flatnonzero(~np.isnan(reward) & ~terminated)
    far = known[_far_values(reward[known].astype(float), FAR_READING)]
    glitches += [Glitch(row, "reward", 0, reward[row]) for row in far[_is_fill(reward[far])]]
    return glitches


class _Path:
    """Each observation once, in the order of time. Row `leaving[i]` leads from reading i to i + 1, or is -1."""

    def __init__(self, obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray) -> None:
        order = chained_order(obs, next_obs)
        ends = np.flatnonzero(jumps(obs[order], next_obs[order]))
        self.readings = np.insert(obs[order], ends + 1, next_obs[order[ends]], axis=0)
        self.leaving = np.insert(order, ends + 1, -1)
        self.place_of = np.argsort(self.leaving)[len(ends) :]
        self.changes = abs(np.diff(self.readings, axis=0, append=self.readings[-1:])) * (self.leaving >= 0)[:, None]
        self.usual_change = np.quantile(self.changes[self.place_of], 0.8, axis=0)
        distances = abs(action - np.median(action, axis=0))
        self.rare_commands = (distances > ABRUPT * np.quantile(distances, 0.9, axis=0)).any(1)

    def confirms_reading(self, place: int, column: int) -> bool:
        """Whether another column or a command changed abruptly along with it. What follows may be a mere reaction."""
        readings = self.readings[:, column]
        while self.leaving[place - 1] >= 0 and readings[place - 1] == readings[place]:
            place -= 1
        step = place - 1 if self.leaving[place - 1] >= 0 else place
        # Sensors on one bus fail together, to the same value.
        others = self.readings[place] != readings[place]
        before = self.changes[max(step - FEW_ROWS, 0) : step].max(0, initial=0)
        abrupt = self.changes[step] > ABRUPT * np.maximum(before, self.usual_change)
        return bool(abrupt[others].any() or self.rare_commands[self.leaving[step]])

    def confirms_commands(self, rows: np.ndarray) -> bool:
        """Whether some column changes far more around these rows than it ever does elsewhere."""
        near = np.isin(self.place_of, self.place_of[rows, None] + np.arange(-FEW_ROWS, RESPONSE_STEPS))
        around, elsewhere = (self.changes[self.place_of[some]].max(0, initial=0) for some in (near, ~near))
        return bool((around > 3 * elsewhere).any())


def _spikes(readings: np.ndarray, goes_on: np.ndarray) -> np.ndarray:
    """The places of values that are leapt to, held for a few rows at most, and left straight for where they began."""
    starts = np.flatnonzero(np.append(True, (np.diff(readings) != 0) | ~goes_on[:-1]))
    lengths, values = np.diff(starts, append=len(readings)), readings[starts]
    out = np.append(np.diff(values), 0) * goes_on[starts + lengths - 1]
    into = np.roll(out, 1)
    sizes = np.minimum(abs(into), abs(out)) * (into * out < 0)
    brief = lengths <= FEW_ROWS
    suspect = brief & (sizes > 0) & _is_extreme(values, sizes * brief)
    ordinary = ~(suspect | np.roll(suspect, -1))  # of the changes out of each value
    changes = abs(out[ordinary])
    if not changes.any():
        return np.array([], int)
    largest = max(sizes[ordinary & np.roll(ordinary, 1)].max(initial=0), changes.mean())
    returns = abs(into + out) < sizes
    # A true jolt rings, but never to the very same value.
    ringing = np.maximum(*(np.roll(sizes, side) * (np.roll(values, 2 * side) != values) for side in (1, -1)))
    bar = np.maximum(SPIKE * np.maximum(largest, ringing), 2 * changes.max())
    found = suspect & returns & (sizes > bar) & ~is_full_turn(sizes)
    return np.flatnonzero(np.repeat(found, lengths))


def _far_values(values: np.ndarray, times: float) -> np.ndarray:
    """The places of rare values that lie so many `times` further from the median than the others do."""
    distances = abs(values - np.median(values)) if len(values) else values
    suspect = _is_extreme(values, distances)
    spread = distances[~suspect].max(initial=0)
    places = np.flatnonzero(suspect & (distances > times * spread))
    _, kinds, counts = np.unique(values[places], return_inverse=True, return_counts=True)
    rare, fill = counts[kinds] <= FEW_ROWS, _is_fill(values[places])
    if not spread:  # a switch, or a sparse reward
        return places[rare & fill]
    bar = times * spread * max(1, 100 / len(values))  # a short log may not show the whole range
    far = (distances[places] > bar) & ~is_full_turn(distances[places])
    return places[fill | (rare & far)]


def _is_extreme(values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """[N] whether each is a fill value, or one of the few distinct values with the largest sizes."""
    extreme = _is_fill(values)
    if extreme.sum() > len(values) / 4:  # they are ordinary here
        extreme[:] = False
    for _ in range(min(2 + len(values) // 1000, 10)):
        left = np.where(extreme, 0, sizes)
        if left.any():
            extreme |= values == values[left.argmax()]
    return extreme


def _is_fill(values: np.ndarray) -> np.ndarray:
    return np.isin(abs(values), FILL_VALUES) | (abs(values) >= UNUSABLE)


def is_full_turn(changes: np.ndarray) -> np.ndarray:
    """Whether each is the size of an angle's wrap."""
    return np.any([abs(changes / turn - 1) < 0.05 for turn in FULL_TURNS], axis=0)
