"""Tables for the terminal."""

from collections.abc import Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from ..envs import Split
from ..envs.registry import FAMILIES, find_family
from .prediction_tables import prediction_sheets
from .tables import Sheet, controls_sheet, model_sheet, ranges_text, representation_sheet, returns_sheet


def print_results(results: Mapping[str, Any]) -> None:
    print_sheets(*result_sheets(results))


def result_sheets(results: Mapping[str, Any]) -> list[Sheet]:
    sheets = [sheet(results) for sheet in (returns_sheet, controls_sheet, model_sheet, representation_sheet)]
    return sheets + prediction_sheets(results["predictions"])


def print_sheets(*sheets: Sheet) -> None:
    console = _console()
    for sheet in sheets:
        if sheet.rows:
            console.print(_table(sheet), sheet.note, "", sep="\n")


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


def _console() -> Console:
    return Console(markup=False, highlight=False, emoji=False)


def _table(sheet: Sheet) -> Table:
    table = Table(title=sheet.title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, header in enumerate(sheet.headers):
        is_number, widest = index >= sheet.text_columns, max(len(row[index]) for row in sheet.rows)
        # In a narrow terminal, headers and long texts give way first.
        least = widest if is_number or widest < 20 else None
        table.add_column(header, justify="right" if is_number else "left", overflow="fold", min_width=least)
    for row in sheet.rows:
        table.add_row(*row)
    return table
