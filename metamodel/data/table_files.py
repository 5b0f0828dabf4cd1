"""Find the tables in a folder, and open them."""

from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from ..config import ColumnSettings
from .columns import Headers
from .doubts import doubt
from .stored import visible
from .tables import Table
from .text_tables import PLAIN_TEXT, TextTable
from .typed_tables import open_parquet

SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet")
LONE_SUFFIXES = (*SUFFIXES, *PLAIN_TEXT)  # in a folder, those are more often notes


def open_tables(path: Path, columns: ColumnSettings) -> list[Table]:
    """The file itself; or the tables in a folder, each named as its task; or else those in the folders below it.

    A folder in which no table has the named columns, such as one of metadata, is passed over.
    """
    if not path.is_dir():
        return [_open(path, path.parent, columns)] if path.name.lower().endswith(LONE_SUFFIXES) else []
    found: list[Table] = []
    unfit: list[Table] = []
    for files in _files_by_folder(path, set()):
        if found and Path(found[0].source).parent == path:
            doubt(files[0].parent, f"its tables are not read, since {path} holds tables itself")
            continue
        tables = [_open(file, path, columns) for file in files]
        if any(Headers(table.headers).has_any(columns.obs) for table in tables):
            found += tables
        else:
            unfit += tables
    if found and unfit:
        doubt(unfit[0].source, "it has none of the observations' columns, and its folder is passed over")
    return found or unfit


def _files_by_folder(folder: Path, seen: set[Path]) -> Iterator[list[Path]]:
    seen.add(folder.resolve())  # a link may lead back up
    paths = visible(folder)
    if files := [path for path in paths if path.name.lower().endswith(SUFFIXES) and not path.is_dir()]:
        yield files
    for path in paths:
        if path.is_dir() and path.resolve() not in seen:
            yield from _files_by_folder(path, seen)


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
