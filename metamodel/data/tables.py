"""What all kinds of table share: named columns, whose cells are read as numbers, times or labels."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..errors import MetamodelError
from .arrays import check_size
from .cells import BadCell, Cells, label, numbers, seconds

Chunk = tuple[np.ndarray, list[Cells]]  # what its user calls each row, and the cells of some columns
LABELS = ("task", "episode")


class Contents(NamedTuple):
    lines: np.ndarray
    """What its user calls each row."""
    values: dict[str, np.ndarray]
    """[rows, columns] for each role, with NaN for no value."""
    labels: dict[str, list[str]]
    """For the roles whose values are places in these."""


class Table:
    source: str
    headers: list[str]
    name = ""
    """That of its task, if no column says."""
    in_task_folder = False
    mark = ""
    """Its decimal mark, if it shows."""
    least_rows = 0
    constants: tuple[str, ...] = ()
    """The values of the last columns, which its folders' names hold."""

    def chunks(self, places: Sequence[int]) -> Iterator[Chunk]:
        raise NotImplementedError

    def place(self, line: int) -> str:
        return f"{self.source}: row {line}"

    def read(self, places: dict[str, list[int]], numbers_before: int = 0) -> Contents:
        """`numbers_before` is the size of the logs so far, which counts towards the limit."""
        wanted = [(role, place) for role, found in places.items() for place in found]
        own = len(self.headers) - len(self.constants)
        stored = sorted({place for _, place in wanted if place < own})
        width = sum(2 if role in ("obs", "exogenous") else role in ("action", "reward") for role, _ in wanted)
        check_size("the data", numbers_before + width * self.least_rows, at_least=True)

        codes: dict[str, dict[str, int]] = {role: {} for role in LABELS if role in places}
        lines, parts, count = [], [], 0
        for some, columns in self.chunks(stored):
            count += len(some)
            check_size("the data", numbers_before + width * count, at_least=True)
            cells = dict(zip(stored, columns, strict=True))
            cells |= {place: [text] * len(some) for place, text in enumerate(self.constants, own)}
            lines.append(some)
            parts.append(
                {
                    role: np.column_stack([self._values(role, some, place, cells[place], codes) for place in found])
                    for role, found in places.items()
                }
            )
        if not count:
            raise MetamodelError(f"{self.source} has no rows of data")
        values = {role: np.concatenate([part.pop(role) for part in parts]) for role in places}
        return Contents(np.concatenate(lines), values, {role: list(found) for role, found in codes.items()})

    def _values(
        self, role: str, lines: np.ndarray, place: int, cells: Cells, codes: dict[str, dict[str, int]]
    ) -> np.ndarray:
        if role in codes:
            return _coded(cells, codes[role])
        try:
            return seconds(cells, self.mark) if role == "time" else numbers(cells, self.mark)
        except BadCell as bad:
            cell = f"{self.place(lines[bad.index])}, column {self.headers[place]!r}"
            raise MetamodelError(f"{cell} holds {str(cells[bad.index])[:40]!r}, and must be {bad.wanted}") from None


def _coded(cells: Cells, codes: dict[str, int]) -> np.ndarray:
    """Each cell's place among the labels, to which new ones are added."""
    distinct, inverse = np.unique(cells, return_inverse=True)
    found = [codes.setdefault(text, len(codes)) if text else np.nan for text in map(label, distinct)]
    return np.array(found, float)[inverse]
