"""However a table is written, it gives the same steps. Once damaged, it gives those steps or says what is wrong."""

import csv
import gzip
import io
from itertools import pairwise
from random import Random

import pytest

from metamodel import MetamodelError
from metamodel.config import ColumnSettings
from metamodel.data.doubts import noting_doubts
from metamodel.run.sources import read_own

HEADER = ["unit", "time", "x", "y", "u", "note"]
SEEDS = 150


def table(random):
    def number():
        return f"{random.uniform(-9, 9):.4f}"

    notes = ["ok", "", "tiède", "left, then right; slow"]
    return [
        [unit, f"{row / 10:.1f}", number(), number(), number(), random.choice(notes)]
        for unit in ("a", "bé")
        for row in range(14)
    ]


def lines_of(rows, order, separator, mark, quoting):
    text = io.StringIO()
    cells = ([row[place].replace(".", mark) for place in order] for row in [HEADER, *rows])
    csv.writer(text, delimiter=separator, quoting=quoting, lineterminator="\n").writerows(cells)
    return text.getvalue().splitlines()


def damaged(lines, separator, random):
    """In a way that leaves a trace: a changed digit would not."""
    row = random.randrange(1, len(lines))
    line, cells = lines[row], lines[row].split(separator)
    cell, letter = random.randrange(len(cells)), random.randrange(len(line))
    others = cells[:cell], cells[cell + 1 :]
    replacements = [
        [line[:letter] + '"' + line[letter:]],
        [line[:letter] + separator + line[letter:]],
        [line[:letter] + "\0" * 64],
        [line + lines[row - 1]],
        [line, lines[0]],
        [line, line],
        [separator.join([*others[0], *others[1]])],
        [separator.join([*others[0], random.choice(["", "NaN", "t", "n", "ERR", "inf"]), *others[1]])],
    ]
    if random.random() < 0.15:
        return "\n".join([*lines[:-1], lines[-1][: random.randrange(1, len(lines[-1]))]])
    return "\n".join([*lines[:row], *random.choice(replacements), *lines[row + 1 :], ""])


def steps_in(path):
    with noting_doubts() as doubts:
        own = read_own(path, ColumnSettings(("x", "y"), ("u",), task="unit", time="time"), allow_pickle=False)
    return [
        (name, *(f"{value:.4f}" for value in [*obs, *action, *next_obs]))
        for name, task in zip(own.names, own.logs.tasks(), strict=True)
        for obs, action, next_obs in zip(task.obs.tolist(), task.action.tolist(), task.next_obs.tolist(), strict=True)
    ], doubts


@pytest.mark.parametrize("first_seed", [0, SEEDS])
def test_a_table_gives_its_clean_steps_or_an_error(tmp_path, first_seed):
    outcomes = set()
    for seed in range(first_seed, first_seed + SEEDS):
        random = Random(seed)
        rows, separator, order = table(random), random.choice(",;\t|"), random.sample(range(6), 6)
        lines = lines_of(rows, order, separator, random.choice(".,"), random.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
        title, ending = random.choice(["", "Log of May 3, 2024\n\n", "# v2\n"]), random.choice(["\n", "\r\n"])
        encoding = random.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
        path, pack = random.choice([(tmp_path / "log.csv", bytes), (tmp_path / "log.csv.gz", gzip.compress)])
        clean = [(*row[:1], *row[2:5], *after[2:4]) for row, after in pairwise(rows) if row[0] == after[0]]

        path.write_bytes(pack((title + "\n".join([*lines, ""])).replace("\n", ending).encode(encoding)))
        assert steps_in(path) == (clean, []), seed

        path.write_bytes(pack((title + damaged(lines, separator, random)).replace("\n", ending).encode(encoding)))
        try:
            steps, doubts = steps_in(path)
        except MetamodelError as error:
            assert "row" in str(error), seed
            outcomes.add("refused")
            continue
        is_unsure = any("may be cut off" in doubt for doubt in doubts)  # which leaves no more trace than that
        assert set(steps[: -1 if is_unsure else None]) <= set(clean) and len(steps) >= len(clean) - 2, seed
        assert steps == clean or doubts, seed
        outcomes.add("whole" if steps == clean else "less")
    assert outcomes == {"refused", "whole", "less"}
