"""A CSV or TSV file, read strictly: a row either has the header's cells, or is named."""

import csv
import gzip
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import IO, Any

import numpy as np

from ..config import ColumnSettings
from ..errors import MetamodelError
from .arrays import MAX_NUMBERS
from .cells import decimal_mark, is_number
from .columns import Headers
from .doubts import doubt
from .stored import blaming
from .tables import Chunk, Table

ENCODINGS = ["utf_8", "utf_32", "utf_16", "cp1252"]  # the first that fits is taken: nearly any bytes fit the last
SEPARATORS = [",", ";", "\t", "|"]
PLAIN_TEXT = (".txt", ".dat")  # in which spaces may separate too
HEAD_LINES, HEAD_CHARACTERS = 200, 50_000  # which show the dialect and the header
CHUNK_CELLS = 8_000  # few, or the garbage collector keeps going over them
MAX_BYTES = 4 * MAX_NUMBERS
NULS = "\0" * 16  # what a power cut leaves of a block that was not yet written

Row = list[str]


class TextTable(Table):
    def __init__(self, path: Path, columns: ColumnSettings) -> None:
        self.path, self.source = path, str(path)
        with blaming(path):
            self.encoding = self._find_encoding()
            head = self._head()
            self.separator = _find_separator(head, spaces=path.suffix.lower() in PLAIN_TEXT)
            reader = self._reader(head)
            rows = dict((reader.line_num, row) for row in reader if "".join(row).strip())  # by their last lines
        if not rows:
            raise MetamodelError(f"{path} is empty")
        self.header_line = _find_header(rows, columns)
        self.header = rows[self.header_line]
        self.headers = [name.strip() for name in self.header]
        if self.separator == " " and self.headers[0] == "#":  # as NumPy's savetxt writes it
            del self.headers[0]
        while self.headers and not self.headers[-1]:
            self.headers.pop()

        body = [row for line, row in rows.items() if line > self.header_line]
        units = next((index for index, row in enumerate(body[:3]) if not _is_units(row, body[-1])), 0)
        above = {line: row for line, row in rows.items() if line < self.header_line}
        self.named = len(self.headers)
        self.top = [*above.values(), *body[:units]]
        self.width = max(mode(map(len, body[units:] or [self.headers])), len(self.headers))
        self.mark = decimal_mark(cell for row in body for cell in row)
        for line, row in above.items():
            if len(row) == self.width and sum(map(is_number, row)) > len(row) / 2:
                raise MetamodelError(f"{self.place(line)} holds data, but the column names come only further down")

    def chunks(self, places: Sequence[int]) -> Iterator[Chunk]:
        with blaming(self.path), self._open("rt", encoding=self.encoding, newline="") as file:
            rows = self._rows(file)
            while chunk := list(islice(rows, max(CHUNK_CELLS // self.width, 50))):
                lines, cells = zip(*chunk, strict=True)
                columns = list(zip(*cells, strict=True))
                yield np.array(lines), [columns[place] for place in places]

    def _rows(self, file: IO[str]) -> Iterator[tuple[int, Row]]:
        """(line, cells). A blank row stands in for what is left out, so that no step leads across it."""
        blank, named = [""] * self.width, self.named
        short: list[tuple[int, int]] = []  # forgiven if the logger stopped there
        for line, row in self._records(file):
            if row == self.header or row in self.top or row == [NULS]:
                if row == self.header or row == [NULS]:
                    cause = "the header is repeated" if row == self.header else "a line is overwritten with NULs"
                    doubt(self.place(line), f"{cause}, and no step leads across it")
                    self._forgive(short)
                yield line, blank
            elif len(row) == self.width and not (self.width > named and "".join(row[named:]).strip()) and not short:
                yield line, row
            elif not "".join(row).strip():
                if len(row) > 1:
                    yield line, blank
            elif not row[0].startswith("#"):
                if len(row) < self.width and len(short) <= len(self.top) + 2:
                    short.append((line, len(row)))
                    continue
                line, count = short[0] if short else (line, len(row))
                more = "fewer" if count < self.width else "more"
                raise MetamodelError(f"{self.place(line)} has {more} cells than the table has columns ({named})")
        self._forgive(short)

    def _forgive(self, short: list[tuple[int, int]]) -> None:
        if short:
            doubt(self.place(short[0][0]), "an incomplete last line is left out")
        short.clear()

    def _records(self, file: IO[str]) -> Iterator[tuple[int, Row]]:
        """Those below the header, each with its first line."""
        reader, line = self._reader(self._whole_lines(file), strict=True), self.header_line + 1
        try:
            for row in reader:
                end = self.header_line + reader.line_num
                if end > line and max(cell.count(self.separator) for cell in row) >= self.named - 1:
                    raise csv.Error("it takes in the rows below")
                yield line, row
                line = end + 1
        except csv.Error as error:
            raise MetamodelError(f"{self.place(line)} has a stray quote or too long a cell: {error}") from None

    def _whole_lines(self, file: IO[str]) -> Iterator[str]:
        """Those below the header, less a last one that was cut in the middle of a cell."""
        shortest = np.inf  # of the last cells so far
        for number, line in enumerate(islice(_lines(file), self.header_line, None), self.header_line + 1):
            text = line.rstrip("\r\n")
            last = text.rpartition(self.separator)[2]
            if text == line != NULS and (text.count('"') % 2 or len(last) < shortest < np.inf):
                doubt(self.place(number), "an incomplete last line is left out")
                return
            if last != text and last and len(last) < shortest and any(map(str.isdigit, last)):
                shortest = len(last)
            yield line

    def _open(self, *arguments: str, **options: str) -> IO[Any]:
        opener: Any = gzip.open if self.path.suffix.lower() == ".gz" else open
        return opener(self.path, *arguments, **options)

    def _reader(self, lines: Iterator[str] | list[str], strict: bool = False) -> Any:
        return csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=strict)

    def _find_encoding(self) -> str:
        from charset_normalizer import from_bytes

        content = bytearray()
        with self._open("rb") as file:
            while block := file.read(2**20):
                content += block
                if len(content) > MAX_BYTES:
                    raise MetamodelError(f"{self.path} is too large: over {MAX_BYTES / 1e9:g} GB of text")
        matches = from_bytes(content, cp_isolation=ENCODINGS, threshold=np.inf, preemptive_behaviour=False)
        if not matches:
            raise MetamodelError(f"{self.path} is not text in UTF-8, UTF-16 or Windows-1252")
        return min((match.encoding for match in matches), key=ENCODINGS.index)

    def _head(self) -> list[str]:
        head, size = [], 0
        with self._open("rt", encoding=self.encoding, newline="") as file:
            for line in islice(_lines(file), HEAD_LINES):
                head.append(line)
                size += min(len(line), HEAD_CHARACTERS // 4)
                if size > HEAD_CHARACTERS:
                    break
        return head


def _lines(file: IO[str]) -> Iterator[str]:
    # Files that were joined end to end have a byte-order mark each.
    return (NULS if NULS in line else line.removeprefix("\ufeff") for line in file)


def _find_separator(head: list[str], spaces: bool) -> str:
    from clevercsv import Detector

    dialect = Detector().detect(
        "".join(head).replace("\0", ""), delimiters=[*SEPARATORS, " "] if spaces else SEPARATORS
    )
    return (dialect and dialect.delimiter) or ","


def _is_units(row: Row, data: Row) -> bool:
    """It has fewer numbers than a row of data, and none but the unit 1."""
    numbers = [cell for cell in row if is_number(cell)]
    return not numbers or (set(numbers) == {"1"} and len(numbers) < sum(map(is_number, data)))


def _find_header(rows: dict[int, Row], columns: ColumnSettings) -> int:
    """The line with most of the names that are asked for, and then with most words: titles may lie above it."""
    words = {line: sum(bool(cell.strip()) and not is_number(cell) for cell in row) for line, row in rows.items()}
    first = next(iter(rows))
    wordy = [line for line, row in rows.items() if line == first or words[line] >= len(row) / 2]
    return max(wordy, key=lambda line: (Headers([*map(str.strip, rows[line])]).count_named(columns), words[line]))
