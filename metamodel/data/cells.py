"""What a table's cells mean: numbers, times and labels. A cell that says that it has no value is NaN."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

import numpy as np

Cells = Sequence[str] | np.ndarray  # text, or an array of numbers, dates or durations

MISSING = {"", "-", "--", "?", "na", "n/a", "n.a.", "nan", "-nan", "nat", "null", "none", "missing"}
MISSING |= {"inf", "+inf", "-inf", "infinity", "-infinity", "#n/a", "#div/0!", "#value!", "#num!", "#ref!"}
TRUTHS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0, "on": 1.0, "off": 0.0}
SIGNS = str.maketrans({"\N{MINUS SIGN}": "-", "\N{NO-BREAK SPACE}": " ", "\N{NARROW NO-BREAK SPACE}": " "})

PLAIN = re.compile(r"[-+]?(\d+(?:[.,]\d*)?|[.,]\d+)(e[-+]?\d+)?")
GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?P<group>[., '])\d{3}((?P=group)\d{3})*((?!(?P=group))[.,]\d*)?")
EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
DURATION = re.compile(r"(?:(\d+) days?,? )?(?:(\d+):)?(\d+):(\d\d(?:\.\d+)?)")
DATE = re.compile(r"(\d{1,4})([./-])(\d\d?)\2(\d{1,4})(.*)")
NAMED_MONTH = re.compile(r"(\d\d?)[ -]([a-z]{3})[a-z]*[ -](\d{4})(.*)", re.IGNORECASE)
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")


class BadCell(Exception):
    def __init__(self, index: int, wanted: str) -> None:
        self.index, self.wanted = index, wanted


def is_number(text: str) -> bool:
    text = _tidy(text)
    return bool(PLAIN.fullmatch(text) or GROUPED.fullmatch(text))


def decimal_mark(cells: Iterable[str]) -> str:
    """That of most numbers which can be read in only one way; or nothing, if none shows."""
    numbers = (text for text in map(_tidy, cells) if is_number(text) and not EITHER_WAY.fullmatch(text))
    marks = Counter(mark for text in numbers for mark in re.findall("[.,]", _ungrouped(text)))
    return max(marks, key=marks.__getitem__, default="")


def numbers(cells: Cells, mark: str) -> np.ndarray:
    """[rows] float64. `mark` is the table's decimal mark, which says what 1,234 and 1.234 mean."""
    if isinstance(cells, np.ndarray):
        if cells.dtype.kind not in "biuf":
            raise BadCell(0, "a number")
        return cells.astype(float)
    with suppress(ValueError):
        return _plain_numbers(cells, mark)
    values = _each(cells, partial(_number, mark=mark))
    if not np.isin(values[~np.isnan(values)], (0, 1)).all():
        for index, text in enumerate(cells):
            if _tidy(text) in TRUTHS:
                raise BadCell(index, "a number, as the others in its column are")
    return values


def seconds(cells: Cells, mark: str) -> np.ndarray:
    """[rows, 2], with dates such as 01/02/2024 read day first and month first. A time with no zone is in UTC."""
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "mM":
        elapsed = cells - np.datetime64(0, "s") if cells.dtype.kind == "M" else cells
        return np.tile(elapsed / np.timedelta64(1, "s"), (2, 1)).T
    with suppress(BadCell):
        return np.tile(numbers(cells, mark), (2, 1)).T
    return _each(cells, partial(_seconds, mark=mark))


def label(cell: object) -> str:
    """A spreadsheet may save 12 as 12.0, and an accent as a letter of its own."""
    text = "" if cell != cell else unicodedata.normalize("NFC", str(cell)).strip().strip("\0")
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", text)


def _plain_numbers(cells: Sequence[str], mark: str) -> np.ndarray:
    """The quick way, for cells that need no thought."""
    joined = "\0".join(cells)
    if "_" in joined or (mark == "," and "." in joined):  # Python reads 1_0 as 10
        raise ValueError
    texts = joined.replace(",", ".").split("\0") if mark == "," else cells
    if len(texts) != len(cells):
        raise ValueError
    return np.fromiter(map(float, texts), float, len(cells))


def _each(cells: Cells, read: Callable[[str], object]) -> np.ndarray:
    values = []
    for index, cell in enumerate(cells):
        try:
            values.append(read(str(cell)))
        except ValueError as error:
            raise BadCell(index, str(error)) from None
    return np.array(values, float)


def _tidy(text: str) -> str:
    return text.translate(SIGNS).strip().lower()


def _ungrouped(text: str) -> str:
    grouped = GROUPED.fullmatch(text)
    return text.replace(grouped["group"], "") if grouped and not EITHER_WAY.fullmatch(text) else text


def _number(cell: str, mark: str) -> float:
    text = _tidy(cell)
    if text in MISSING or text in TRUTHS:
        return TRUTHS.get(text, np.nan)
    if not is_number(text):
        raise ValueError("a number such as -1.5")
    if EITHER_WAY.fullmatch(text):
        if (mark or ".") not in text:
            raise ValueError("written so that its mark cannot be taken for one between thousands")
    elif (grouped := GROUPED.fullmatch(text)) and grouped["group"] == mark:
        raise ValueError("written with the decimal mark of the other numbers")
    return float(_ungrouped(text).replace(",", "."))


def _seconds(cell: str, mark: str) -> tuple[float, float]:
    if _tidy(cell) in MISSING or is_number(cell):
        return (_number(cell, mark),) * 2
    text = cell.strip()
    if duration := DURATION.fullmatch(text.replace(",", ".") if " " not in text else text):
        days, hours, minutes, rest = (float(part or 0) for part in duration.groups())
        return (60 * (60 * (24 * days + hours) + minutes) + rest,) * 2
    day_first, month_first = (_moment(text, day_first) for day_first in (True, False))
    if np.isnan(day_first) and np.isnan(month_first):
        raise ValueError("a number, or a date and time such as 2024-03-19 14:05:09.2")
    return day_first, month_first


def _moment(text: str, day_first: bool) -> float:
    with suppress(ValueError):
        moment = datetime.fromisoformat(_iso(text, day_first))
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return np.nan


def _iso(text: str, day_first: bool) -> str:
    if date := NAMED_MONTH.fullmatch(text):
        day, month, year, clock = date[1], str(MONTHS.index(date[2].lower()) + 1), date[3], date[4]
    elif date := DATE.fullmatch(text):
        year, month, day, clock = date[1], date[3], date[4], date[5]
        if len(day) == 4:
            year, day, month = (day, year, month) if day_first else (day, month, year)
    else:
        return text
    if hour := re.fullmatch(r"[ T](\d\d?)(:.*?) ?([AP]M)?( UTC)?", clock, re.IGNORECASE):
        hours = int(hour[1]) % 12 + 12 * (hour[3].upper() == "PM") if hour[3] else int(hour[1])
        clock = f"T{hours:02}{hour[2]}"
    return f"{year}-{month:0>2}-{day:0>2}{clock}"
