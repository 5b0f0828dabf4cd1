"""A CSV or TSV file, read strictly: a row either has the header's cells, or is named."""

import csv
import gzip
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, zip_longest
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np

from ..config import ColumnSettings
from ..errors import MetamodelError
from .arrays import MAX_NUMBERS
from .cells import is_value, is_word
from .columns import Headers, asked
from .doubts import doubt
from .stored import blaming
from .tables import Chunk, Table

ENCODINGS = ["utf-8", "windows-1252"]  # tried in this order, where no byte-order mark names another
SEPARATORS = [",", ";", "\t", "|"]
PLAIN_TEXT = (".txt", ".dat")  # in which spaces may separate too
HEAD_LINES, HEAD_CHARACTERS = 200, 50_000  # which show the dialect and the header
FOOTER_LINES = 5
CHUNK_CELLS = 8_000  # few, or the garbage collector keeps going over them
MAX_BYTES = 4 * MAX_NUMBERS
NULS = "\0" * 16  # what a power cut leaves of a block that was not yet written
LINE = re.compile(r"[^\r\n]*(?:\r{0,2}\n|\r)|[^\r\n]+")  # Python's csv module ends lines in CR CR LF on Windows
SUMMARY = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt|mean|average|min|max)\W*", re.IGNORECASE)

Row = list[str]


class TextTable(Table):
    def __init__(self, path: Path, columns: ColumnSettings) -> None:
        self.path, self.source = path, str(path)
        with blaming(path):
            head = list(islice(self._lines(), HEAD_LINES))
            head = head[: max(8, HEAD_CHARACTERS // max([1, *map(len, head)]))]
            self.separator = _find_separator(head, spaces=path.suffix.lower() in PLAIN_TEXT)
            reader = self._reader(head)
            rows = dict((reader.line_num, row) for row in reader if "".join(row).strip())  # by their last lines
        if not rows:
            raise MetamodelError(f"{path} is empty")
        self.mark = "." if self.separator in ", " else ""  # the others are usual where points mark thousands
        self.header_line, self.header = _find_header(rows, columns)
        body = [row for line, row in rows.items() if line > self.header_line] or [self.header]
        self.headers = [name.strip() for name in self.header] or [
            str(place) * any(map(str.strip, cells)) for place, cells in enumerate(zip_longest(*body, fillvalue=""), 1)
        ]
        if self.separator == " " and self.headers[0] == "#":  # as NumPy's savetxt writes it
            del self.headers[0]
        while self.headers and not self.headers[-1]:
            self.headers.pop()

        units = body[: next((index for index, row in enumerate(body[:3]) if not _is_units(row, body[-1])), 0)]
        above = {line: row for line, row in rows.items() if line <= self.header_line and row is not self.header}
        self.named, self.top, self.example = len(self.headers), [*above.values(), *units], body[len(units)]
        self.width = max(mode(map(len, body[len(units) :])), self.named)
        self.units = next((row for row in units if len(row) >= self.named), [])[: self.named]
        self.shortest_end = min(len(row[-1]) for row in body[len(units) : -1] or body)
        for line, row in above.items():
            if len(row) == self.width and sum(map(is_value, row)) > len(row) / 2:
                raise MetamodelError(f"{self.place(line)} holds data, but the column names come only further down")

    def chunks(self, places: Sequence[int]) -> Iterator[Chunk]:
        with blaming(self.path):
            rows = self._rows()
            while chunk := list(islice(rows, max(CHUNK_CELLS // self.width, 50))):
                lines, cells = zip(*chunk, strict=True)
                columns = list(zip(*cells, strict=True))
                yield np.array(lines), [columns[place] for place in places]

    def _rows(self) -> Iterator[tuple[int, Row]]:
        """(line, cells). A blank row stands in for what is left out, so that no step leads across it."""
        blank = [""] * self.width
        footer: list[tuple[int, Row]] = []  # short rows and totals, which are forgiven if the table ends there
        for line, row in self._records():
            if row and row in (self.header, [NULS]):
                cause = "the header is repeated" if row == self.header else "a line is overwritten with NULs"
                doubt(self.place(line), f"{cause}, and no step leads across it")
                self._forgive(footer)
                yield line, blank
            elif row in self.top or not any(map(str.strip, row)):
                yield from [(line, blank)] * (len(row) > 1)
            elif len(row) == self.width or not row[0].startswith("#"):
                footer.append((line, row))
                if len(footer) > len(self.top) + FOOTER_LINES or not (len(row) < self.width or self._is_total(row)):
                    yield from map(self._checked, footer)
                    footer, self.example = [], row
        self._forgive(footer)

    def _checked(self, record: tuple[int, Row]) -> tuple[int, Row]:
        line, row = record
        if len(row) != self.width or "".join(row[self.named :]).strip():
            more = "fewer" if len(row) < self.width else "more"
            raise MetamodelError(f"{self.place(line)} has {more} cells than the table has columns ({self.named})")
        return record

    def _is_total(self, row: Row) -> bool:
        """Unlike the row before, it starts with a word such as Total, or with any word in place of a value."""
        cell, usual = next((pair for pair in zip(row, self.example, strict=False) if pair[0]), ("", ""))
        return (
            cell != usual and cell[0].isalpha() and bool(SUMMARY.fullmatch(cell) or (is_value(usual) and is_word(cell)))
        )

    def _forgive(self, footer: list[tuple[int, Row]]) -> None:
        for line, row in footer:
            doubt(self.place(line), f"{'a summary' if self._is_total(row) else 'an incomplete last line'} is left out")
        footer.clear()

    def _records(self) -> Iterator[tuple[int, Row]]:
        """Those below the header, each with its first line."""
        reader, line = self._reader(self._body(), strict=True), self.header_line + 1
        try:
            for row in reader:
                end = self.header_line + reader.line_num
                if end > line and max(cell.count(self.separator) for cell in row) >= self.named - 1:
                    raise csv.Error("it takes in the rows below")
                yield line, row
                line = end + 1
        except csv.Error as error:
            raise MetamodelError(f"{self.place(line)} has a stray quote or too long a cell: {error}") from None

    def _body(self) -> Iterator[str]:
        for number, line in enumerate(islice(self._lines(), self.header_line, None), self.header_line + 1):
            if not line.endswith(("\r", "\n")):
                if line.count('"') % 2:
                    return doubt(self.place(number), "an incomplete last line is left out")
                if len(line.rpartition(self.separator)[2]) < self.shortest_end:
                    doubt(self.place(number), "the file may be cut off in this row's last cell, which is read as it is")
            yield line

    def _lines(self) -> Iterator[str]:
        from bs4 import UnicodeDammit

        with gzip.open(self.path) if self.path.suffix.lower() == ".gz" else self.path.open("rb") as file:
            if not 0 < (size := file.seek(0, os.SEEK_END)) <= MAX_BYTES:
                raise MetamodelError(f"{self.path} is {f'too large: over {MAX_BYTES / 1e9:g} GB' if size else 'empty'}")
            file.seek(0)
            decoded = UnicodeDammit(file.read(), user_encodings=ENCODINGS)
        if (text := decoded.unicode_markup) is None or decoded.contains_replacement_characters:
            raise MetamodelError(f"{self.path} is not text; save it as CSV in UTF-8")
        # Files that were joined end to end have a byte-order mark each.
        return (f"{NULS}\n" if NULS in line[0] else line[0].removeprefix("\ufeff") for line in LINE.finditer(text))

    def _reader(self, lines: Iterable[str], strict: bool = False) -> Any:
        return csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=strict)


def _find_separator(head: list[str], spaces: bool) -> str:
    from clevercsv import Detector

    sample = "\n".join(line.replace("\0", "").strip(" \r\n")[:2000] for line in head)  # it is slow on long cells
    dialect = Detector().detect(sample, delimiters=[*SEPARATORS, " "] if spaces else SEPARATORS)
    return (dialect and dialect.delimiter) or ","


def _is_units(row: Row, data: Row) -> bool:
    """It has fewer values than a row of data, and none but the unit 1."""
    values = [cell for cell in row if is_value(cell)]
    return not values or (set(values) == {"1"} and len(values) < sum(map(is_value, data)))


def _find_header(rows: dict[int, Row], columns: ColumnSettings) -> tuple[int, Row]:
    """The last line above the data, and the header, which is empty if the table has none.

    Titles may lie above a header, so it is the line with most of the names that are asked for, and then of words.
    """
    names, width = [name for _, name in asked(columns)], mode(map(len, rows.values()))
    words = {line: sum(map(is_word, row)) for line, row in rows.items()}
    named = {
        line: sum(bool(Headers([*map(str.strip, row)]).matching(name)) for name in names if not name.isdecimal())
        for line, row in rows.items()
        if words[line] >= len(row) / 2 or line == min(rows)
    }
    line = max(named, key=lambda line: (named[line], words[line]))
    if named[line] or (words[line] > 1 and len(rows[line]) >= width - 1 and not any(map(is_value, rows[line]))):
        return line, rows[line]
    line = next((line for line, row in rows.items() if len(row) == width and not row[0].startswith("#")), line)
    cells, numbers = [cell.strip() for cell in rows[line] if cell.strip()], [str(place + 1) for place in range(width)]
    # Names may be numbers too: those of sensors, or a frame's own, which count from 0.
    if names and {*names} <= {*cells} and (cells == ["0", *numbers][: len(cells)] or not {*names} <= {*numbers}):
        return line, rows[line]
    return line - 1, []
