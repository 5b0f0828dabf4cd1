"""A Parquet file, or a pandas, Polars or Arrow frame. A column of lists is as many columns: `q[0]`, `q[1]`..."""

import glob
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import MetamodelError
from .cells import Cells
from .stored import blaming
from .tables import Chunk, Table

# DuckDB would otherwise download an extension for whatever it cannot read.
OFFLINE: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
HEAD_ROWS = 100  # which show how long a column's lists are

Fetch = Callable[[Sequence[int]], list[np.ndarray]]


def is_frame(data: object) -> bool:
    return hasattr(type(data), "columns")


def open_frame(frame: Any, source: str) -> Table:
    with blaming(source):
        if hasattr(frame, "fetchnumpy"):
            return _open_relation(source, frame, frame.columns)
        frame = frame.collect() if hasattr(type(frame), "collect") else frame
        names = getattr(type(frame), "column_names", None) and frame.column_names
        names = [str(name) for name in names or frame.columns]
        heads = [_frame_column(frame[:HEAD_ROWS], index) for index in range(len(names))]
        widths = dict(enumerate(map(_list_width, heads)))
        return TypedTable(source, names, widths, len(frame), lambda wanted: [_frame_column(frame, i) for i in wanted])


def open_parquet(path: Path) -> Table:
    with blaming(path):
        database, pattern = _database().cursor(), glob.escape(str(path.resolve()))
        database.execute("set enable_progress_bar = false")
        # The relation's own names will not do: it renames `V` if there is a `v`.
        schema = database.execute("select name, num_children from parquet_schema(?)", [pattern]).fetchall()
        names, nested = [], 0
        for name, children in schema[1:]:
            if not nested:
                names.append(name)
            nested = max(nested - 1, 0) + (children or 0)
        return _open_relation(str(path), database.read_parquet(pattern, hive_partitioning=False), names)


class TypedTable(Table):
    def __init__(self, source: str, names: list[str], list_widths: dict[int, int], size: int, fetch: Fetch) -> None:
        self.source, self.name, self.least_rows = source, source, size
        self.names, self.list_widths, self.fetch = names, list_widths, fetch
        self.headers = []
        self.origins: list[tuple[int, int]] = []  # each header's column, and its place in that column's lists
        for column, name in enumerate(names):
            width = list_widths.get(column, 0)
            self.headers += [f"{name}[{item}]" for item in range(width)] or [name]
            self.origins += [(column, item) for item in range(width or 1)]

    def chunks(self, places: Sequence[int]) -> Iterator[Chunk]:
        wanted = sorted({self.origins[place][0] for place in places})
        if self.least_rows:
            with blaming(self.source):
                cells = {i: self._cells(i, values) for i, values in zip(wanted, self.fetch(wanted), strict=True)}
            origins = (self.origins[place] for place in places)
            yield np.arange(self.least_rows), [cells[column][item] for column, item in origins]

    def _cells(self, column: int, values: np.ndarray) -> list[Cells]:
        width = self.list_widths.get(column)
        if not width:
            return [_plain(values)]
        lists = [_filled(cell) if _is_list(cell) else np.full(width, np.nan) for cell in values]
        for row, cell in enumerate(lists):
            if len(cell) != width:
                name = self.names[column]
                raise MetamodelError(f"{self.place(row)}, column {name!r} holds {len(cell)} values, and not {width}")
        return [_plain(items) for items in np.stack(lists).T]


@cache
def _database() -> Any:
    """One for all files, since each has threads and buffers of its own."""
    import duckdb

    return duckdb.connect(config=OFFLINE)


def _open_relation(source: str, relation: Any, names: list[str]) -> Table:
    def fetch(columns: Sequence[int], rows: Any = relation) -> list[np.ndarray]:
        return list(rows.select(", ".join(f"#{column + 1} as c{column}" for column in columns)).fetchnumpy().values())

    lists = [column for column, kind in enumerate(relation.types) if kind.id in ("list", "array")]
    heads = fetch(lists, relation.limit(HEAD_ROWS)) if lists else []
    widths = dict(zip(lists, map(_list_width, heads), strict=True))
    return TypedTable(source, names, widths, relation.count("*").fetchall()[0][0], fetch)


def _frame_column(frame: Any, index: int) -> np.ndarray:
    if hasattr(type(frame), "iloc"):
        return frame.iloc[:, index].to_numpy()
    return np.asarray(frame.to_series(index) if hasattr(frame, "to_series") else frame.column(index))


def _is_list(cell: object) -> bool:
    return isinstance(cell, list | tuple) or bool(getattr(cell, "ndim", 0))


def _list_width(head: np.ndarray) -> int:
    return next((len(cell) for cell in head if _is_list(cell)), 0)


def _filled(values: Any) -> np.ndarray:
    """With NaN, or its like, for DuckDB's nulls."""
    if not np.ma.is_masked(values):
        return np.asarray(values)
    if values.dtype.kind in "mM":
        return values.filled(values.dtype.type("NaT"))
    return values.astype(float if values.dtype.kind == "f" else object).filled(np.nan)


def _plain(values: np.ndarray) -> Cells:
    """Anything but numbers and times becomes text, and so every cell of a mixed column is judged by itself."""
    values = _filled(values)
    if values.dtype.kind in "biufmM":
        return values
    return [cell if isinstance(cell, str) else _text(cell) for cell in values]


def _text(cell: object) -> str:
    return "" if (text := str(cell)) in ("None", "nan", "NaT", "<NA>") else text
