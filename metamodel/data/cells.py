"""What a table's cells mean: numbers, times and labels. A cell that says that it has no value is NaN."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

Cells = Sequence[str] | np.ndarray  # text, or an array of numbers, dates or durations

MISSING = {"", "-", "--", "?", "na", "n/a", "n.a.", "nan", "-nan", "nat", "null", "none", "missing"}
MISSING |= {"inf", "+inf", "-inf", "infinity", "-infinity", "#n/a", "#div/0!", "#value!", "#num!", "#ref!"}
TRUTHS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0, "on": 1.0, "off": 0.0}

PLAIN = re.compile(r"[-+]?(\d+(?:[.,]\d*)?|[.,]\d+)(e[-+]?\d+)?")
GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?P<group>[., '])\d{3}((?P=group)\d{3})*((?!(?P=group))[.,]\d*)?")
EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")

DATES = ("%Y-%m-%d", "%d-%b-%Y", "%d-%B-%Y", "%b-%d-%Y", "%B-%d-%Y")
CLOCKS = [form.format(rest) for form in (" %H:%M{}", " %I:%M{} %p", " %H:%M{}%z") for rest in (":%S", ":%S.%n", "")]
RESPELLINGS = {
    r"(:\d\d),(\d)": r"\1.\2",  # a decimal comma
    r"^(\w+)[./ -](\w+),?[./ -](\d+)(,? |T|$)": r"\1-\2-\3 ",  # a date
    r"(\d)([AP]M)": r"\1 \2",
    r" ?(UTC|Z)$| $|(?<=DAY),|(?<=DAYS),| (?=[-+]\d)": "",
}
# A year of two digits could stand first or last, and 14:05 could be hours or minutes, so neither is read.
SECONDS = r"""select case
    when regexp_full_match(cell, '(\d+ DAYS? )?\d+:\d\d:\d\d(\.\d+)?') then epoch(try_cast(cell as interval))
    when regexp_full_match(cell, '\d\d?:\d\d\.\d+') then epoch(try_cast('0:' || cell as interval))
    when regexp_matches(cell, '^\d{4}-.*\d$') then epoch(try_cast(cell as timestamptz))
    when regexp_matches(cell, '^(\w+-\w+-)?\d{4}') then epoch(try_strptime(cell, FORMATS))
end from unnest(string_split(?, chr(10))) as cells(cell)"""


class BadCell(Exception):
    def __init__(self, index: int, wanted: str) -> None:
        self.index, self.wanted = index, wanted


def database() -> Any:
    """A cursor on one DuckDB for all files, since each has threads and buffers of its own."""
    return _connection().cursor().execute("set enable_progress_bar = false; set TimeZone = 'UTC'")


@cache
def _connection() -> Any:
    import duckdb

    # It would otherwise download an extension for whatever it cannot read.
    return duckdb.connect(config={"autoinstall_known_extensions": False, "autoload_known_extensions": False})


def is_number(text: str) -> bool:
    return bool(PLAIN.fullmatch(tidy := _tidy(text)) or GROUPED.fullmatch(tidy))


def is_value(text: str) -> bool:
    """A number, a truth or a time."""
    return is_number(text) or _tidy(text) in TRUTHS or bool(re.match(r"\d+[-/.:]\d+[-/.:]\d", _tidy(text)))


def is_word(text: str) -> bool:
    return not is_value(text) and _tidy(text) not in MISSING


def is_dated(cells: Cells) -> bool:
    """Whether a column of times holds dates or durations, and not numbers."""
    if isinstance(cells, np.ndarray):
        return cells.dtype.kind in "mM"
    return not is_number(next((cell for cell in cells if _tidy(cell) not in MISSING), "0"))


def numbers(cells: Cells) -> np.ndarray:
    """[rows] float64. The mark in 1,234 or 1.234 is taken as a decimal one, which `marks` is there to check."""
    if isinstance(cells, np.ndarray):
        if cells.dtype.kind not in "biuf":
            raise BadCell(0, "a number")
        return cells.astype(float)
    joined = "\0".join(cells)
    with suppress(ValueError):
        if "_" not in joined and joined.count("\0") < len(cells):  # Python reads 1_0 as 10
            return np.fromiter(map(float, joined.replace(",", ".").split("\0")), float, len(cells))
    values = np.array([_number(index, _tidy(cell)) for index, cell in enumerate(cells)])
    if not np.isin(values[~np.isnan(values)], (0, 1)).all():
        for index in (index for index, cell in enumerate(cells) if _tidy(cell) in TRUTHS):
            raise BadCell(index, "a number, as the others in its column are")
    return values


def marks(cells: Sequence[str], mark: str) -> Iterator[tuple[int, bool]]:
    """The numbers that were read with this decimal mark, and whether each can be read in no other way."""
    for index, text in enumerate(map(_tidy, cells) if mark in "".join(cells) else ()):
        if mark in _ungrouped(text) and is_number(text):
            yield index, not EITHER_WAY.fullmatch(text)


def seconds(cells: Cells) -> np.ndarray:
    """[rows, 2] from dates or durations, with 01/02/2024 read day first and month first. No zone means UTC."""
    if isinstance(cells, np.ndarray):
        elapsed = cells - np.datetime64(0, "s") if cells.dtype.kind == "M" else cells
        return np.tile(elapsed / np.timedelta64(1, "s"), (2, 1)).T
    ways, text = [], "\n".join(" ".join(cell.split()) for cell in cells).upper()
    for pattern, spelling in RESPELLINGS.items():
        text = re.sub(pattern, spelling, text, flags=re.MULTILINE)
    for order in ("%d-%m-%Y", "%m-%d-%Y"):
        formats = [*(date + clock for date in (order, *DATES) for clock in (*CLOCKS, "")), "%Y%m%dT%H%M%S"]
        found = database().execute(SECONDS.replace("FORMATS", str(formats)), [text]).fetchall()
        ways.append(np.array(found, float))
    for index in np.flatnonzero(np.isnan(ways).all(0)).tolist():
        if _tidy(cells[index]) not in MISSING:
            raise BadCell(index, "a number, or in all rows a time such as 14:05:09.2 or 2024-03-19 14:05:09.2")
    return np.hstack(ways)


def label(cell: object) -> str:
    """A spreadsheet may save 12 as 12.0, an accent as a letter of its own, and a space of another kind."""
    text = "" if cell != cell else re.sub("[\0\u200b\ufeff]", "", unicodedata.normalize("NFC", str(cell)))
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", " ".join(text.split()))


def _tidy(text: str) -> str:
    return (text if text.isascii() else " ".join(text.split()).replace("\N{MINUS SIGN}", "-")).strip().lower()


def _ungrouped(text: str) -> str:
    grouped = GROUPED.fullmatch(text)
    return text.replace(grouped["group"], "") if grouped and not EITHER_WAY.fullmatch(text) else text


def _number(index: int, text: str) -> float:
    if text in MISSING or text in TRUTHS:
        return TRUTHS.get(text, np.nan)
    if not is_number(text):
        raise BadCell(index, "a number such as -1.5")
    return float(_ungrouped(text).replace(",", "."))
