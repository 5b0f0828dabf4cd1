"""A table as CSV, Markdown and LaTeX. Names that users typed stay text in each."""

import csv
import re
from io import StringIO

from pylatexenc.latexencode import unicode_to_latex

from .tables import Sheet

LATEX = {letter: "\\" + letter for letter in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # these two would be read as arguments of the line break before them
    "*": "{*}",
    "±": r"$\pm$",
    "²": "$^2$",
}
BEYOND_ASCII = {"unknown_char_policy": "unihex", "unknown_char_warning": False}


def as_csv(sheet: Sheet) -> str:
    """A spreadsheet would run a name that starts like a formula, unless an apostrophe leads it."""
    text, count = StringIO(), sheet.text_columns
    rows = [[*(re.sub(r"^(?=\s*[=+\-@])", "'", cell) for cell in row[:count]), *row[count:]] for row in sheet.rows]
    csv.writer(text, lineterminator="\n").writerows([sheet.headers, *rows])
    return text.getvalue()


def as_markdown(sheet: Sheet) -> str:
    def escaped(text: str) -> str:
        # An underscore within a word means nothing, and families' names are full of them.
        return re.sub(r"[\\`*\[\]<>|&~$@]|:(?=//)|(?<=www)\.|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _one_line(text))

    rule = ["---" if index < sheet.text_columns else "---:" for index in range(len(sheet.headers))]
    header, *rows = ([escaped(cell) for cell in row] for row in (sheet.headers, *sheet.rows))
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows)) + f"\n{escaped(sheet.note)}\n"


def as_latex(sheet: Sheet) -> str:
    """It needs the booktabs package."""

    def escaped(text: str) -> str:
        plain = _one_line(text).translate(str.maketrans(LATEX))
        return re.sub(r"[^\0-\x7f]+", lambda found: unicode_to_latex(found[0], **BEYOND_ASCII), plain)

    header, *rows = (" & ".join(map(escaped, row)) + r" \\" for row in (sheet.headers, *sheet.rows))
    columns = "l" * sheet.text_columns + "r" * (len(sheet.headers) - sheet.text_columns)
    top = [r"\begin{table}", r"\centering", rf"\caption{{{escaped(f'{sheet.title}. {sheet.note}')}}}"]
    body = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*top, *body, r"\end{tabular}", r"\end{table}", ""])


def _one_line(text: str) -> str:
    return " ".join(text.split())


FORMATS = {"csv": as_csv, "md": as_markdown, "tex": as_latex}
