"""What all kinds of table share: named columns, whose cells are read as numbers, times or labels."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ..errors import MetamodelError
from .arrays import check_size
from .cells import BadCell, Cells, is_dated, label, marks, numbers, seconds

Chunk = tuple[np.ndarray, list[Cells]]  # what its user calls each row, and the cells of some columns
LABELS = ("task", "episode")
NUMBERS = {"obs": 2, "exogenous": 2, "action": 1, "reward": 1}  # that a cell becomes


class Table:
    source: str
    headers: list[str]
    units: Sequence[str] = ()
    name = ""
    """That of its task, if no column says."""
    in_task_folder = False
    mark = "."
    """Its decimal mark where no number shows one; or nothing, if people write such a table with either."""
    has_dates = False
    least_rows = 0
    constants: tuple[str, ...] = ()
    """The values of the last columns, which its folders' names hold."""

    def chunks(self, places: Sequence[int]) -> Iterator[Chunk]:
        raise NotImplementedError

    def place(self, line: int) -> str:
        return f"{self.source}: row {line}"

    def unit(self, place: int) -> str:
        return label(self.units[place]).strip("[]() -") if place < len(self.units) else ""

    def read(self, places: dict[str, list[int]], numbers_before: int = 0) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """What its user calls each row; and [rows, columns] for each role, with NaN for no value.

        A task or an episode is its place in `labels`. `numbers_before`, the logs so far, counts towards the limit.
        """
        own = len(self.headers) - len(self.constants)
        stored = sorted({place for found in places.values() for place in found if place < own})
        width = sum(NUMBERS.get(role, 0) * len(found) for role, found in places.items())
        check_size("the data", numbers_before + width * self.least_rows, at_least=True)

        self.labels: dict[str, dict[str, int]] = {role: {} for role in LABELS}
        self._shown: dict[int, str] = {}  # the decimal mark that each column shows
        self._unsure: dict[tuple[int, str], str] = {}  # the first number such as 1.070, by column and mark
        lines, parts, count = [], defaultdict(list), 0
        for some, columns in self.chunks(stored):
            count += len(some)
            check_size("the data", numbers_before + width * count, at_least=True)
            cells = dict(zip(stored, columns, strict=True))
            cells |= {place: [text] * len(some) for place, text in enumerate(self.constants, own)}
            lines.append(some)
            for role, found in places.items():
                parts[role].append(np.column_stack([self._values(role, some, place, cells[place]) for place in found]))
        if not count:
            raise MetamodelError(f"{self.source} has no rows of data")
        shown = "".join({*self._shown.values()}) or self.mark
        for (place, mark), cell in self._unsure.items():
            if self._shown.get(place, shown) != mark:
                raise MetamodelError(
                    f"{cell}, whose {mark!r} may mark thousands or decimals. Save the table without marks between "
                    "thousands, and with one more decimal if this is one"
                )
        return np.concatenate(lines), {role: np.concatenate(parts.pop(role)) for role in places}

    def _values(self, role: str, lines: np.ndarray, place: int, cells: Cells) -> np.ndarray:
        def holds(index: int) -> str:
            return f"{self.place(lines[index])}, column {self.headers[place]!r} holds {str(cells[index])[:40]!r}"

        if role in LABELS:
            codes, (distinct, inverse) = self.labels[role], np.unique(cells, return_inverse=True)
            return np.array([codes.setdefault(x, len(codes)) if x else np.nan for x in map(label, distinct)])[inverse]
        try:
            if role == "time" and is_dated(cells):
                self.has_dates = True
                return seconds(cells)
            values = numbers(cells)
            if not isinstance(cells, np.ndarray):
                self._note_marks(place, cells, holds)
        except BadCell as bad:
            raise MetamodelError(f"{holds(bad.index)}, and must be {bad.wanted}") from None
        return np.tile(values, (2, 1)).T if role == "time" else values

    def _note_marks(self, place: int, cells: Sequence[str], holds: Callable[[int], str]) -> None:
        for mark in ".,".replace(self._shown.get(place, ""), ""):
            for index, is_sure in marks(cells, mark):
                if not is_sure:
                    self._unsure.setdefault((place, mark), holds(index))
                elif self._shown.setdefault(place, mark) == mark:
                    break
                else:
                    raise BadCell(index, "written with the decimal mark of the other numbers")
