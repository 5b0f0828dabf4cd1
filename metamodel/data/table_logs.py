"""From the rows of tables to episodes. A row holds an observation and the action that was taken there."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..config import ColumnSettings
from ..errors import MetamodelError
from .arrays import MAX_NUMBERS, MIN_ROWS, as_transitions, check_size, gather
from .columns import find_columns, has_column, spelled_out
from .doubts import check_rounding, doubt
from .logs import Logs, Transitions
from .stored import natural_order
from .tables import LABEL, NUMBER, SECONDS, Table

GAP = 1.5  # times the usual step in time
FORMS = {"task": LABEL, "episode": LABEL, "time": SECONDS}
A_NUMBER = "a number such as -1.5, within float32's range"


def read_tables(
    tables: Sequence[Table], columns: ColumnSettings, inherited: bool = False
) -> tuple[Logs, list[str], ColumnSettings]:
    """The logs, their tasks' names in natural order, and the columns by their full names.

    If `columns` are `inherited` from a run, the tables may lack its task and reward columns.
    """
    for role in ("task", "reward") if inherited else ():
        if not any(has_column(table.headers, getattr(columns, role)) for table in tables):
            columns = replace(columns, **{role: ""})  # type: ignore[arg-type]
    places = [find_columns(table.source, table.headers, columns) for table in tables]
    named = spelled_out(tables[0].headers, places[0])
    for table, own in zip(tables, places, strict=True):
        if (count := sum(map(len, own.values()))) != (expected := sum(map(len, places[0].values()))):
            raise MetamodelError(f"[columns] matches {count} columns of {table.source}, but {expected} of the first")
    width = 2 * len(named.obs + named.exogenous) + len(named.action) + 1
    check_size("the data", width * sum(table.count(MAX_NUMBERS // width + 1) for table in tables), at_least=True)

    parts: dict[str, list[Transitions]] = {}
    sources: dict[str, str] = {}
    for table in tables:
        for name, source, rows in _Rows(table, find_columns(table.source, table.headers, named)).tasks():
            if name in parts and not named.task:
                raise MetamodelError(f"{sources[name]} and {source} are two files for one task; keep one")
            parts.setdefault(name, []).append(rows)
            sources.setdefault(name, source)
    if named.task:
        _check_spellings(sources)
    names, total = sorted(parts, key=natural_order), sum(part.size for some in parts.values() for part in some)
    tasks = ((sources[name], Transitions.join(parts.pop(name))) for name in names)
    return gather(tasks, total, len(named.exogenous)), names, named


class _Rows:
    """The cells of one table that `places` name, as [rows, columns] for each role."""

    def __init__(self, table: Table, places: dict[str, list[int]]) -> None:
        self.table, self.places = table, places
        wanted = [(FORMS.get(role, NUMBER), place) for role, found in places.items() for place in found]
        self.rows, arrays = table.read(wanted)
        if not len(self.rows):
            raise MetamodelError(f"{table.source} has no rows of data")
        self.cells = {role: np.stack([arrays.pop(0) for _ in found], axis=1) for role, found in places.items()}

    def tasks(self) -> Iterator[tuple[str, str, Transitions]]:
        """Each one's name, what messages call it, and its transitions."""
        everything = np.arange(len(self.rows))
        self._check_not_summary(everything, averages=True)
        self._check_numbers("obs", everything)
        self._check_numbers("time", everything, "a number, or a date and time such as 2024-03-19 14:05:09.2")
        (task, names), (episode, _) = self._labels("task"), self._labels("episode")
        order = np.lexsort((episode, task))
        for rows in np.split(order, np.flatnonzero(np.diff(task[order])) + 1):
            name, source = self.table.name, self.table.source
            if names:
                name = names[task[rows[0]]]
                source = f"{self.table.place(self.rows[rows.min()])} starts the task {name!r}"
            yield name, source, self._transitions(source, rows, np.diff(episode[rows]) == 0)

    def _transitions(self, source: str, rows: np.ndarray, goes_on: np.ndarray) -> Transitions:
        """`goes_on` [rows - 1] is whether the next row has the same episode's label."""
        if len(rows) == 1:
            raise MetamodelError(f"{source}, which has only that row. Correct it, or delete it if it is not data")
        goes_on &= self._in_step(source, rows, goes_on) if "time" in self.cells else np.diff(rows) == 1
        ended = np.zeros(len(rows), bool)
        if "terminated" in self.cells:
            given = self.cells["terminated"][rows]
            self._check("terminated", rows, (given == 0) | (given == 1), "0, 1, true or false")
            ended = given[:, 0] == 1
        goes_on = np.append(goes_on & ~ended[:-1], False)
        episodes = np.split(rows, np.flatnonzero(~goes_on[:-1]) + 1)
        if len(episodes) > max(len(rows) / 2, MIN_ROWS) or not goes_on.any():
            raise MetamodelError(
                f"{source}: most rows do not follow on from the one before. Sort them by task, episode and time"
            )
        for episode in episodes:
            self._check_not_summary(episode)
            if len(episode) == 1:
                doubt(self.table.place(self.rows[episode[0]]), "an episode of one row holds no step, and is left out")
        steps = np.flatnonzero(goes_on)
        here = rows[steps]
        for role in ("action", "reward", "exogenous"):  # an episode's last row needs none
            self._check_numbers(role, here)
        if ended.any() and "reward" in self.cells:
            doubt(self.table.source, "the reward in an episode's last row is dropped, since no row shows its outcome")
        obs, action = (self._float32(role, rows) for role in ("obs", "action"))
        reward, inputs = (self._float32(role, here) if role in self.cells else None for role in ("reward", "exogenous"))
        after = steps + 1
        flags = ended[after], ~goes_on[after]
        return as_transitions(source, obs[steps], action[steps], reward, obs[after], *flags, exogenous=inputs)

    def _in_step(self, source: str, rows: np.ndarray, same_episode: np.ndarray) -> np.ndarray:
        """[rows - 1] whether the next row comes about one usual step later."""
        steps = np.diff(self.cells["time"][rows, 0])
        usual = np.median(steps[same_episode]) if same_episode.any() else np.inf
        if usual <= 0:
            name = self.table.headers[self.places["time"][0]]
            raise MetamodelError(f"{source}: {name!r} does not rise from row to row. Sort by it, or leave it out")
        in_step = (steps > 0) & (steps <= GAP * usual)
        if (cuts := same_episode & ~in_step).any() and "episode" in self.cells:
            doubt(self.table.place(self.rows[rows[cuts.argmax() + 1]]), "a gap in time cuts an episode in two")
        return in_step

    def _labels(self, role: str) -> tuple[np.ndarray, list[str]]:
        """Each row's place in a list of the column's labels, which is in natural order."""
        if role not in self.cells:
            return np.zeros(len(self.rows), int), []
        codes, inverse = np.unique(self.cells[role][:, 0], return_inverse=True)
        texts = self.table.labels(self.places[role][0])
        labels = [_label(texts[code]) for code in codes.tolist()]
        places = {name: place for place, name in enumerate(sorted({*labels}, key=natural_order))}
        found = np.array([places[label] for label in labels])[inverse]
        self._check(role, np.arange(len(found)), found[:, None] != places.get("", -1), f"the name of its {role}")
        return found, list(places)

    def _float32(self, role: str, rows: np.ndarray) -> np.ndarray:
        given, names = self.cells[role][rows], [repr(self.table.headers[place]) for place in self.places[role]]
        with np.errstate(over="ignore", invalid="ignore"):
            check_rounding(self.table.source, given, rounded := given.astype(np.float32), names)
        return rounded

    def _check_numbers(self, role: str, rows: np.ndarray, wanted: str = A_NUMBER) -> None:
        if role in self.cells:
            self._check(role, rows, np.abs(self.cells[role][rows]) <= np.finfo(np.float32).max, wanted)

    def _check(self, role: str, rows: np.ndarray, good: np.ndarray, wanted: str) -> None:
        if not good.all():
            row, column = np.unravel_index(good.argmin(), good.shape)
            self.table.refuse(self.rows[rows[row]], self.places[role][column], wanted)

    def _check_not_summary(self, rows: np.ndarray, averages: bool = False) -> None:
        """Refuses a last row that sums up the others, in every column that varies."""
        if len(rows) <= MIN_ROWS:
            return
        values = np.hstack([self.cells["obs"][rows], self.cells["action"][rows]])
        with np.errstate(all="ignore"):
            values = values[:, np.ptp(values[:-1], axis=0) > 0]
            above, last = values[:-1], values[-1]
            misses = {"totals": abs(last - above.sum(0)) / abs(last)}
            if averages:
                misses["averages"] = abs(last - above.mean(0)) / above.std(0)
        for kind, miss in misses.items():
            if len(miss) > 1 and (miss < 0.01).all():
                place = self.table.place(self.rows[rows[-1]])
                raise MetamodelError(f"{place} holds the {kind} of the rows above it; delete it")


def _label(text: str) -> str:
    """A spreadsheet may save 12 as 12.0, and an accent as a letter of its own."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", unicodedata.normalize("NFC", text).strip())


def _check_spellings(sources: dict[str, str]) -> None:
    seen: dict[str, str] = {}
    for name, source in sources.items():
        other = seen.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if other != name:
            raise MetamodelError(f"{source}, which looks like {other!r}. Spell them alike, or tell them further apart")
