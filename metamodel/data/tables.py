"""The cells of a CSV, TSV or Parquet file, or of a data frame. DuckDB parses them all."""

import glob
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from ..errors import MetamodelError
from .stored import blaming, visible

SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet")
# DuckDB would otherwise download an extension for whatever it cannot read.
OFFLINE: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
CSV: dict[str, Any] = {"auto_detect": False, "header": False, "null_padding": True, "strict_mode": False}
CSV |= {"parallel": False, "hive_partitioning": False}

# SQL for what the cell `{0}` holds, or NULL.
NUMBER = "coalesce(try_cast({0} as double), try_cast(try_cast({0} as boolean) as double))"
TEXT = "trim(coalesce({0}::varchar, ''))"
SECONDS = (
    "coalesce(try_cast({0} as double), epoch(try_cast({0}::varchar as timestamptz)), "
    "epoch(try_cast({0}::varchar as interval)))"
)
LABEL = f"hash({TEXT})"


def table_files(path: Path) -> list[Path]:
    """The path itself if it is a table, or else the tables in it."""
    files = visible(path) if path.is_dir() else [path]
    return [file for file in files if file.name.lower().endswith(SUFFIXES) and file.is_file()]


def is_frame(data: object) -> bool:
    """Of pandas, Polars or Arrow."""
    return hasattr(data, "columns")


@cache
def _database() -> Any:
    """One for all tables, since each has threads and buffers of its own."""
    import duckdb

    return duckdb.connect(config=OFFLINE)


@dataclass(frozen=True)
class Table:
    source: str
    name: str
    """That of its task, if no column says."""
    headers: list[str]
    cells: Any
    """A DuckDB relation: nothing is read until it is asked."""
    first_row: int
    """What its user calls the first row of data: 2 below a line of headers, and otherwise 0."""

    @staticmethod
    def open(data: Any, name: str = "") -> "Table":
        """From a file's path, or from a data frame and what to call it."""
        database = _database().cursor()
        database.execute("set enable_progress_bar = false")
        if not isinstance(data, Path):
            with blaming(name):
                cells = database.register("frame", data).table("frame")
            return Table(name, name, cells.columns, cells, 0)
        path, name = glob.escape(str(data.resolve())), Path(data.name.removesuffix(".gz")).stem
        with blaming(data):
            if data.suffix.lower() == ".parquet":
                cells = database.read_parquet(path, hive_partitioning=False)
                return Table(str(data), name, cells.columns, cells, 0)
            # DuckDB's own guess of the separator is thrown by one bad row, which it would then fail to name.
            if not (
                top := database.read_csv(path, columns={"line": "text"}, sep="\x1f", quotechar="", **CSV)
                .limit(1)
                .fetchall()
            ):
                raise MetamodelError(f"{data} is empty")
            separator = max(",;\t|", key=(line := top[0][0] or "").count)
            # As text, so that a bad cell can be quoted; and one to spare, in which a row with too many cells shows.
            columns = {f"cell{index}": "text" for index in range(line.count(separator) + 2)}
            cells = database.read_csv(path, columns=columns, sep=separator, quotechar='"', escapechar='"', **CSV)
            top = cells.limit(1).fetchall()
        headers = [(header or "").strip() for header in top[0]]
        return Table(str(data), name, headers, cells.limit(2**62 - 1, offset=1), 2)

    def count(self, most: int) -> int:
        """Its rows, up to `most`."""
        with blaming(self.source):
            return self.cells.limit(most).count("*").fetchall()[0][0]

    def read(self, wanted: Sequence[tuple[str, int]]) -> tuple[np.ndarray, list[np.ndarray]]:
        """The places of the rows that are not blank; and of those, an array for each (SQL, column). NULL is NaN."""
        filled = [f"{TEXT.format(f'#{column + 1}')} != ''" for column in range(len(self.headers))]
        named = max(column for column, header in enumerate(self.headers) if header) + 1
        queries = [" or ".join(filled), " or ".join(filled[named:]) or "false"]
        queries += [form.format(f"#{column + 1}") for form, column in wanted]
        with blaming(self.source):
            arrays = self.cells.select(", ".join(f"{query} as c{i}" for i, query in enumerate(queries))).fetchnumpy()
        rows = np.flatnonzero(arrays.pop("c0"))
        if (too_long := arrays.pop("c1")).any():
            raise MetamodelError(f"{self.place(too_long.argmax())} has more cells than there are column names")
        columns = (arrays.pop(key)[rows] for key in list(arrays))
        return rows, [column.filled(np.nan) if np.ma.isMA(column) else column for column in columns]

    def labels(self, column: int) -> dict[int, str]:
        """The text behind each of the column's `LABEL` codes."""
        cell = f"#{column + 1}"
        with blaming(self.source):
            return dict(self.cells.select(f"{LABEL.format(cell)}, {TEXT.format(cell)}").distinct().fetchall())

    def place(self, row: int) -> str:
        return f"{self.source}: row {row + self.first_row}"

    def refuse(self, row: int, column: int, wanted: str) -> NoReturn:
        [(text,)] = self.cells.select(TEXT.format(f"#{column + 1}")).limit(1, offset=int(row)).fetchall()
        held = f"holds {text[:40]!r}" if text else "is empty"
        raise MetamodelError(f"{self.place(row)}, column {self.headers[column]!r} {held}, and must be {wanted}")
