"""Find the tables in a folder, and open them."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from ..config import ColumnSettings
from ..errors import MetamodelError
from .cells import is_value
from .columns import Headers
from .doubts import doubt
from .stored import visible
from .tables import Table
from .text_tables import PLAIN_TEXT, TextTable
from .typed_tables import open_parquet

SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet")
METADATA = ("meta", "metadata")  # folders of tables that are no logs, as in LeRobot's datasets


def open_tables(path: Path, columns: ColumnSettings) -> list[Table]:
    """The file itself; or the tables in a folder, each named as its task; or else those in the folders below it."""
    if not path.is_dir():
        return [_open(path, path.parent, columns)] if path.name.lower().endswith(SUFFIXES + PLAIN_TEXT) else []
    tables = {file: _open(file, path, columns) for file in _files(path, set()) if _is_table(file, columns)}
    own, below = ([table for file, table in tables.items() if (file.parent == path) == top] for top in (True, False))
    logs = [any(Headers(table.headers).has_any(columns.obs) for table in some) for some in (own, below)]
    if all(logs):
        raise MetamodelError(
            f"{path} holds logs both itself and in folders, such as {below[0].source}. Keep them all in one folder, "
            "or each task's in a folder of its own"
        )
    read, others = (below, own) if logs[1] or not own else (own, below)
    if others and any(logs):
        doubt(others[0].source, "it has none of the observations' columns, and its folder is passed over")
    return read


def _files(folder: Path, seen: set[Path]) -> Iterator[Path]:
    seen.add(folder.resolve())  # a link may lead back up
    for path in visible(folder):
        if not path.is_dir():
            yield path
        elif path.resolve() not in seen and path.name not in METADATA:
            yield from _files(path, seen)


def _is_table(file: Path, columns: ColumnSettings) -> bool:
    """Plain text may just be notes."""
    with suppress(MetamodelError):
        if file.suffix.lower() in PLAIN_TEXT and sum(map(is_value, (table := TextTable(file, columns)).example)) > 1:
            return Headers(table.headers).has_any(columns.obs)
    return file.name.lower().endswith(SUFFIXES)


def _open(file: Path, root: Path, columns: ColumnSettings) -> Table:
    table = open_parquet(file) if file.suffix.lower() == ".parquet" else TextTable(file, columns)
    folders = file.parent.relative_to(root).parts
    table.name = "/".join(folders) or Path(file.stem if file.suffix.lower() == ".gz" else file.name).stem
    table.in_task_folder = bool(folders)
    # Partitioned data keeps some columns in its folders' names, as in terrain=ice/part-0.parquet.
    for name, _, value in (unquote(folder).partition("=") for folder in folders if "=" in folder):
        if name not in table.headers:
            table.headers = [*table.headers, name]
            table.constants += (value.removeprefix("__HIVE_DEFAULT_PARTITION__"),)
    return table
