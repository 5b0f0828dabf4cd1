"""What the readers of all formats share: a task that is measured but not yet loaded, and how files are listed."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import IO, NamedTuple

from numpy.lib import format as npy

from ..errors import MetamodelError
from .logs import Transitions

Shape = tuple[int, ...]

# A hyphen is a minus sign in `goal_-0.5`, but not in `task-2`.
NUMBER = re.compile(r"((?:(?<![^_ =])-)?\d+(?:\.\d+)?)")


class StoredTask(NamedTuple):
    name: str
    path: Path
    rows: int  # at most: loading may drop some
    shapes: Mapping[str, Shape]  # of its columns
    load: Callable[[], Transitions]


def natural_order(name: str) -> tuple[list[str | float], str]:
    """Numbers compare by value, and accents the same way whichever form the file system stores them in."""
    name = unicodedata.normalize("NFC", name)
    return [float(part) if place % 2 else part.casefold() for place, part in enumerate(NUMBER.split(name))], name


def visible(folder: Path, pattern: str = "*") -> list[Path]:
    """Matches in natural order, without hidden files such as macOS's `._obs.npy` or anything in hidden folders."""
    found = (path.relative_to(folder) for path in folder.glob(pattern))
    shown = (path.as_posix() for path in found if not any(part.startswith((".", "__")) for part in path.parts))
    return [folder / name for name in sorted(shown, key=natural_order)]


@contextmanager
def blaming(path: Path | str) -> Iterator[None]:
    """Names the file in any failure: zip, HDF5 and pickle parsers raise every kind of error on a damaged one."""
    try:
        yield
    except (MetamodelError, MemoryError):
        raise
    except Exception as error:
        cause = re.split(r"\n\n|\nPossible", str(error))[0]  # DuckDB goes on to advise on its own options
        raise MetamodelError(f"cannot read {path}: {' '.join(cause.split())}") from error


def npy_shape(file: IO[bytes]) -> Shape:
    """From the header alone, which is never pickled."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    return read_header(file)[0]


def count_numbers(shapes: Mapping[str, Shape]) -> int:
    """A task's size once loaded, when it has `next_obs` whether or not its files do."""
    return sum(map(prod, ({"next_obs": shapes["obs"]} | dict(shapes)).values()))
