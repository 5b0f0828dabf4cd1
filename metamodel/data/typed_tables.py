"""A Parquet file, or a pandas, Polars or Arrow frame, read by DuckDB. A column of lists is `q[0]`, `q[1]`..."""

import glob
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import MetamodelError
from .cells import Cells, database
from .stored import blaming
from .tables import Chunk, Table

HEAD_ROWS = 100  # which show how long a column's lists are


def is_frame(data: object) -> bool:
    return hasattr(type(data), "columns")


def open_frame(frame: Any, source: str) -> Table:
    with blaming(source):
        frame = frame.collect() if hasattr(type(frame), "collect") else frame
        names = [*map(str, frame.column_names if hasattr(type(frame), "column_names") else frame.columns)]
        if hasattr(type(frame), "iloc"):
            frame = frame.astype({name: object for name, kind in frame.dtypes.items() if kind.kind in "Oc"})
            # All rows decide a column's type, or a late fraction would be rounded.
            frame = database().execute(f"set pandas_analyze_sample = {len(frame) + 1}").from_df(frame)
        elif not hasattr(frame, "fetchnumpy"):  # as a bare stream, or DuckDB would need PyArrow for a Polars frame
            frame = database().from_arrow(type("Stream", (), {"__arrow_c_stream__": frame.__arrow_c_stream__})())
        return TypedTable(source, frame, names)


def open_parquet(path: Path) -> Table:
    with blaming(path):
        cursor, pattern = database(), glob.escape(str(path.resolve()))
        schema = cursor.execute("select name, num_children from parquet_schema(?)", [pattern]).fetchall()
        names, nested = [], 0
        for name, children in schema[1:]:
            if not nested:
                names.append(name)
            nested = max(nested - 1, 0) + (children or 0)
        return TypedTable(str(path), cursor.read_parquet(pattern, hive_partitioning=False), names)


class TypedTable(Table):
    def __init__(self, source: str, relation: Any, names: list[str]) -> None:
        """The relation's own names will not do: it renames `V` if there is a `v`."""
        self.source, self.name, self.relation = source, source, relation
        self.least_rows, self.headers = relation.count("*").fetchall()[0][0], []
        self.origins: list[tuple[str, str, int, int]] = []  # each header's column, name, lists' length and item
        for place, (name, kind) in enumerate(zip(names, relation.types, strict=True), 1):
            is_list = kind.id in ("list", "array")
            width = (is_list and relation.limit(HEAD_ROWS).aggregate(f"mode(len(#{place}))").fetchall()[0][0]) or 0
            self.headers += [f"{name}[{item}]" for item in range(width)] or [name]
            self.origins += [(f"#{place}", name, width, item + 1) for item in range(width or 1)]

    def chunks(self, places: Sequence[int]) -> Iterator[Chunk]:
        origins = [self.origins[place] for place in places]
        for column, name, width in sorted({origin[:3] for origin in origins if origin[2]}):
            (lengths,) = self._fetch([f"coalesce(len({column}), {width})"])
            for row in np.flatnonzero(np.not_equal(lengths, width)).tolist():
                raise MetamodelError(f"{self.place(row)}, column {name!r} holds {lengths[row]} values, and not {width}")
        if self.least_rows:
            items = [f"({column})[{item}]" if width else column for column, _, width, item in origins]
            yield np.arange(self.least_rows), self._fetch(items)

    def _fetch(self, expressions: list[str]) -> list[Cells]:
        with blaming(self.source):
            selected = self.relation.select(", ".join(f"{each} as c{i}" for i, each in enumerate(expressions)))
            return [*map(_cells, selected.fetchnumpy().values())]


def _cells(values: np.ndarray) -> Cells:
    """Anything but numbers and times becomes text, and so every cell of a mixed column is judged by itself."""
    kind = values.dtype.kind
    if kind in "fmM" or (kind in "biu" and not np.ma.is_masked(values)):
        return np.ma.filled(values, np.nan if kind == "f" else values.dtype.type("NaT") if kind in "mM" else 0)
    return ["" if cell is None or cell != cell else str(cell) for cell in values.tolist()]
