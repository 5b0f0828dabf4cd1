"""Tables for the terminal."""

from collections.abc import Mapping
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.console import Console, JustifyMethod
from rich.table import Table

from ..envs import Split
from ..envs.registry import FAMILIES, find_family
from .prediction_tables import prediction_sheets
from .tables import Sheet, controls_sheet, model_sheet, ranges_text, representation_sheet, returns_sheet

NARROW_TEXT = 24  # characters


def result_sheets(results: Mapping[str, Any]) -> list[Sheet]:
    sheets = [sheet(results) for sheet in (returns_sheet, controls_sheet, model_sheet, representation_sheet)]
    return sheets + prediction_sheets(results["predictions"])


def print_sheets(*sheets: Sheet) -> None:
    """Whole, however narrow the output is: rich would crop a table to its console."""
    console, boundless = _console(), _console(width=1_000_000)
    for sheet in sheets:
        if sheet.rows:
            is_narrow = console.is_terminal and boundless.measure(_table(sheet)).maximum > console.width
            boundless.print(_table(sheet, is_narrow))
            console.print(sheet.note, "", sep="\n")


def print_families() -> None:
    console = _console()
    for name in FAMILIES:
        family = find_family(name)
        ends = "; ".join(
            f"observation {column} leaves ({low:g}, {high:g})"
            for column, (low, high) in (family.alive_between or {}).items()
        )
        console.print(name, style="bold")
        console.print(f"  {family.summary}")
        console.print(
            f"  {family.episode_steps} steps; ends early: {ends or 'never'}; symmetries: {len(family.symmetries())}"
        )
        for split_name, split in family.splits.items():
            console.print(f"  --split {split_name}: {_ranges(split)}")
    console.print("\nYour own: --env module:Class, or --env gym/ID with ranges in --config.")


def _ranges(split: Split) -> str:
    tested = (
        f"\n      task_{name}: {'; or '.join(map(ranges_text, boxes))}" for name, boxes in split.test_ranges.items()
    )
    ood = "".join(tested) or "; no OOD tasks"
    return f"trains on {ranges_text(split.train)}{ood}"


def _console(width: int | None = None) -> Console:
    return Console(width=width, markup=False, highlight=False, emoji=False)


def _table(sheet: Sheet, is_narrow: bool = False) -> Table:
    """In a narrow one, headers and long texts run over several lines. Numbers never do."""
    table = Table(
        title=sheet.title,
        title_justify="left",
        box=box.SIMPLE_HEAD,
        padding=(0, 0, 0, 1),
        pad_edge=False,
        show_edge=False,
    )
    for index, header in enumerate(sheet.headers):
        is_number, widest = index >= sheet.text_columns, max(cell_len(row[index]) for row in sheet.rows)
        least = max([widest if is_number else min(widest, NARROW_TEXT), *map(cell_len, header.split())])
        justify: JustifyMethod = "right" if is_number else "left"
        table.add_column(header, justify=justify, overflow="fold", max_width=least if is_narrow else None)
    for row in sheet.rows:
        table.add_row(*row)
    return table
