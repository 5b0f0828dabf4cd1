"""From the rows of tables to episodes. A row holds an observation and the action that was taken there."""

import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..config import ColumnSettings
from ..errors import MetamodelError
from . import clock
from .arrays import MIN_ROWS, gather, transitions_of
from .columns import Headers, find_columns, spelled_out
from .doubts import check_rounding, doubt
from .glitches import Glitch, without_glitches
from .logs import Logs, Transitions
from .steps import known_steps
from .stored import natural_order
from .tables import Table

OF_THE_STEP = ("action", "reward", "exogenous")  # an episode's last row needs none of these
LARGEST = float(np.finfo(np.float32).max)


class _Part(NamedTuple):
    """What one table holds of one task."""

    source: str
    table: Table
    lines: np.ndarray
    rows: Transitions


def read_tables(
    tables: Sequence[Table], columns: ColumnSettings, inherited: bool = False
) -> tuple[Logs, list[str], ColumnSettings, float]:
    """The logs, their tasks' names in natural order, the columns by their full names, and the time step or 0.

    If `columns` are `inherited` from a run, the tables may lack its task and reward columns.
    """
    for role in ("task", "reward") if inherited else ():
        if not any(Headers(table.headers).has_any([getattr(columns, role)]) for table in tables):
            columns = replace(columns, **{role: ""})  # type: ignore[arg-type]
    named = spelled_out(tables, columns)
    parts: dict[str, list[_Part]] = {}
    paces, times, size = [], [], 0
    for table in tables:
        rows = _Rows(table, find_columns(table.source, table.headers, named), size)
        for name, part in rows.tasks():
            if name in parts and not (named.task or table.in_task_folder):
                raise MetamodelError(f"{parts[name][0].source} and {part.source} are two files for one task; keep one")
            parts.setdefault(name, []).append(part)
            size += sum(column.numel() for column in part.rows[:4])
        paces += rows.paces
        if named.time and not table.has_dates:
            times += [np.nanmin(rows.cells["time"]), np.nanmax(rows.cells["time"])]
    time_step = clock.common_step(paces)
    if times:
        name = f"{named.time} {table.unit(rows.places['time'][0])}"
        clock.check_not_dates(table.source, name, min(times), max(times), time_step)
    if named.task:
        _check_spellings({name: some[0].source for name, some in parts.items()})
    names, total = sorted(parts, key=natural_order), sum(part.rows.size for some in parts.values() for part in some)
    tasks = (_task(parts.pop(name), named) for name in names)
    return gather(tasks, total, len(named.exogenous)), names, named, time_step


def _task(parts: list[_Part], named: ColumnSettings) -> tuple[str, Transitions]:
    def place(glitch: Glitch) -> str:
        table, line = [(part.table, line) for part in parts for line in part.lines][glitch.row]
        names = {"action": named.action, "reward": [named.reward]}.get(glitch.field, named.obs + named.exogenous)
        return (
            f"{table.place(line)}, {'the row after it, ' * (glitch.field == 'next_obs')}column {names[glitch.column]!r}"
        )

    return parts[0].source, without_glitches(parts[0].source, Transitions.join([part.rows for part in parts]), place)


class _Rows:
    """The cells of one table that `places` name, as [rows, columns] for each role."""

    def __init__(self, table: Table, places: dict[str, list[int]], size_before: int) -> None:
        self.table, self.places = table, places
        self.lines, self.cells = table.read(places, size_before)
        self.labels = {role: list(codes) for role, codes in table.labels.items()}
        self.paces: list[clock.Pace] = []
        if "time" in self.cells:
            self.cells["time"] = clock.one_reading(table.source, self.cells["time"])[:, None]
        self.known = {role: abs(values) <= LARGEST for role, values in self.cells.items()}

    def tasks(self) -> Iterator[tuple[str, _Part]]:
        filled = np.flatnonzero(np.any([known.any(1) for known in self.known.values()], axis=0))
        if not len(filled):
            raise MetamodelError(f"{self.table.source} has no rows of data")
        filled = filled[:-1] if self._ends_in_summary(filled, averages=True) else filled
        usable = filled[self._complete(filled, [role for role in self.cells if role not in OF_THE_STEP])]
        task, episode = self._ranks("task", usable), self._ranks("episode", usable)
        order = np.lexsort((episode, task))
        for some in np.split(order, np.flatnonzero(np.diff(task[order])) + 1):
            rows, name, source = usable[some], self.table.name, self.table.source
            if "task" in self.cells:
                name = self.labels["task"][int(self.cells["task"][rows[0], 0])]
                source = f"{self._place(rows.min())} starts the task {name!r}"
            yield name, self._part(source, self._without_repeats(rows))

    def _part(self, source: str, rows: np.ndarray) -> _Part:
        if len(rows) == 1:
            raise MetamodelError(f"{source}, which has only that row. Correct it, or delete it if it is not data")
        ended = self._terminated(rows)
        goes_on = np.append(self._follows(source, rows) & ~ended[:-1], False)
        episodes = np.split(rows, np.flatnonzero(~goes_on[:-1]) + 1)
        if len(episodes) > max(len(rows) / 2, MIN_ROWS) or not goes_on.any():
            raise MetamodelError(
                f"{source}: most rows do not follow on from the one before. Sort them by task, episode and time"
            )
        for episode, stop in zip(episodes, np.flatnonzero(~goes_on), strict=True):
            if self._ends_in_summary(episode):
                goes_on[stop - 1] = False
            elif len(episode) == 1:
                doubt(self._place(episode[0]), "an episode of one row holds no step, and is left out")
        goes_on[goes_on] = self._complete(rows[goes_on], [role for role in OF_THE_STEP if role in self.cells])
        columns = {role: self._float32(role, rows) for role in ("obs", *OF_THE_STEP) if role in self.cells}
        if "reward" in columns:
            columns["reward"] = columns["reward"][:, 0]
        columns |= {"terminated": ended, "truncated": ~goes_on, "line": self.lines[rows]}
        restarts = "time" in self.cells and (np.diff(self.cells["time"][rows, 0]) < 0).any()
        steps = known_steps(columns, lambda row: self._place(rows[row]), marked="episode" in self.cells or restarts)
        return _Part(source, self.table, steps.pop("line"), transitions_of(steps))

    def _follows(self, source: str, rows: np.ndarray) -> np.ndarray:
        """[rows - 1] whether the next row is one step later in the same episode."""
        same_episode = np.diff(self._ranks("episode", rows)) == 0
        if "time" not in self.cells:
            return same_episode & (np.diff(rows) == 1)
        steps = np.diff(self.cells["time"][rows, 0])
        usual = float(np.median(steps[same_episode])) if same_episode.any() else np.inf
        if usual <= 0:
            name = self.table.headers[self.places["time"][0]]
            raise MetamodelError(f"{source}: {name!r} does not rise from row to row. Sort by it, or leave it out")
        paces = [
            clock.pace_of(self._place(rows[some[0]]), steps[some]) for some in clock.stretches(steps, same_episode)
        ]
        clock.common_step(paces)
        self.paces += paces
        in_step = clock.in_step(steps, usual)
        if (cuts := same_episode & ~in_step).any() and "episode" in self.cells:
            doubt(self._place(rows[cuts.argmax() + 1]), "a gap in time cuts an episode in two")
        return same_episode & in_step

    def _without_repeats(self, rows: np.ndarray) -> np.ndarray:
        """A row that was written twice has the same time too."""
        if "time" not in self.cells:
            return rows
        repeats = np.flatnonzero(np.diff(self.cells["time"][rows, 0]) == 0) + 1
        for values in self.cells.values():
            this, last = values[rows[repeats]], values[rows[repeats - 1]]
            repeats = repeats[np.isclose(this, last, rtol=0, atol=0, equal_nan=True).all(1)]
        if len(repeats):
            doubt(self._place(rows[repeats[0]]), "a row that repeats the one before it is left out")
        return np.delete(rows, repeats)

    def _complete(self, rows: np.ndarray, roles: list[str]) -> np.ndarray:
        """[rows] whether each has a value in all columns of these roles. Most must."""
        known = np.hstack([self.known[role][rows] for role in roles])
        complete = np.all(known, axis=1)
        if not complete.all():
            column = known.sum(0).argmin()
            name = self.table.headers[[place for role in roles for place in self.places[role]][column]]
            cell = f"{self._place(rows[known[:, column].argmin()])}, column {name!r}"
            lacking = int((~complete).sum())
            if lacking > len(rows) / 2:
                raise MetamodelError(f"{cell} has no value, and {lacking:,} of {len(rows):,} rows lack one")
            doubt(cell, f"a value is missing or infinite; rows left out for that: {lacking:,}")
        return complete

    def _terminated(self, rows: np.ndarray) -> np.ndarray:
        flags = self.cells["terminated"][rows, 0] if "terminated" in self.cells else np.zeros(len(rows))
        if (wrong := ~np.isin(flags, (0, 1))).any():
            cell = f"{self._place(rows[wrong.argmax()])}, column {self.table.headers[self.places['terminated'][0]]!r}"
            raise MetamodelError(f"{cell} holds {flags[wrong.argmax()]:g}, and must be 0, 1, true or false")
        return flags == 1

    def _ranks(self, role: str, rows: np.ndarray) -> np.ndarray:
        """Of each row's label, in natural order."""
        if role not in self.cells:
            return np.zeros(len(rows), int)
        codes, inverse = np.unique(self.cells[role][rows, 0].astype(int), return_inverse=True)
        labels = [natural_order(self.labels[role][code]) for code in codes]
        return np.argsort(sorted(range(len(labels)), key=labels.__getitem__))[inverse]

    def _float32(self, role: str, rows: np.ndarray) -> np.ndarray:
        given = np.where(self.known[role][rows], self.cells[role][rows], np.nan)
        check_rounding(self.table.source, given, [repr(self.table.headers[place]) for place in self.places[role]])
        return given.astype(np.float32)

    def _place(self, row: int) -> str:
        return self.table.place(self.lines[row])

    def _ends_in_summary(self, rows: np.ndarray, averages: bool = False) -> bool:
        """Whether the last row sums up the others, in every column that varies and that it fills."""
        if len(rows) <= MIN_ROWS:
            return False
        values = np.hstack([self.cells["obs"][rows], self.cells["action"][rows]])
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            above, last, spread = values[:-1], values[-1], np.nanstd(values[:-1], axis=0)
            telling = (spread > 0) & np.isfinite(last)
            is_total = (abs(last - np.nansum(above, axis=0)) < 0.01 * abs(last))[telling].all()
            is_average = averages and (abs(last - np.nanmean(above, axis=0)) < 0.01 * spread)[telling].all()
        if found := (is_total and telling.any() and (spread > 0).sum() > 1) or (is_average and telling.sum() > 1):
            doubt(self._place(rows[-1]), "a summary is left out")
        return bool(found)


def _check_spellings(sources: dict[str, str]) -> None:
    seen: dict[str, str] = {}
    for name, source in sources.items():
        other = seen.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if other != name:
            raise MetamodelError(f"{source}, which looks like {other!r}. Spell them alike, or tell them further apart")
