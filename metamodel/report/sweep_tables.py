"""A sweep as rows of numbers, and as a sentence for each parameter."""

from collections.abc import Mapping, Sequence
from math import floor, log10
from statistics import fmean, median
from typing import Any

from .statistics import mean_interval
from .tables import Sheet, number

Sweep = Mapping[str, Any]
Row = dict[str, Any]

RETURNS = ("return", "no_context_return", "learned_return")
LOST = 0.25  # of the way from the baseline task's return to that of random actions
GROWN, EXACT = 3.0, 0.001  # the model gives way at so many times its baseline error, which counts as at least that
COLUMNS = (
    *("parameter", "value", "in_range"),
    *(name + end for name in RETURNS for end in ("", "_low", "_high")),
    *("random_return", "error", "median_error", "novelty", "falls", "fall_step", "fallen", "terminated", "failure"),
)
RULE = (
    f"A return holds until it has lost {LOST:.0%} of the way from the baseline task's to that of random actions. "
    f"The model gives way where its error is {GROWN:g} times that of the baseline task, and over {GROWN * EXACT:g}. "
    "Where the return gives way before that, the policy is named, though the task may just be harder."
)


def summary(point: Mapping[str, Any]) -> Row:
    """One task's means over its episodes, under the names in `COLUMNS`. What was not measured is None."""
    row: Row = {name: point.get(name) for name in COLUMNS}
    for name in RETURNS:
        if name in point:
            row[name], row[f"{name}_low"], row[f"{name}_high"] = mean_interval(point[name])
    means = ("random_return", "error", "median_error", "novelty", "fallen", "terminated")
    row |= {name: fmean(point[name]) for name in means if name in point}
    if "fall_step" in point:
        steps = [step for step in point["fall_step"] if step is not None]
        row |= {"falls": len(steps) / len(point["fall_step"]), "fall_step": median(steps) if steps else None}
    return row


def sweep_rows(sweep: Sweep) -> dict[str, list[Row]]:
    """Each parameter's, by rising value. Their `text` is the value, with enough digits to tell it from the others."""
    rows = {}
    for name, line in sweep["parameters"].items():
        values = [point["value"] for point in line["points"]]
        digits = next(count for count in range(3, 18) if len({f"{x:.{count}g}" for x in values}) == len(values))
        rows[name] = [summary(x) | {"parameter": name, "text": f"{x['value']:.{digits}g}"} for x in line["points"]]
    return rows


def full_sheet(sweep: Sweep) -> Sheet:
    """For `sweep.csv`."""
    rows = [row for some in sweep_rows(sweep).values() for row in some]
    return Sheet("", [*COLUMNS], 1, [["" if row[x] is None else str(row[x]) for x in COLUMNS] for row in rows], "")


def sweep_sheet(sweep: Sweep) -> Sheet:
    rows, names = [row for some in sweep_rows(sweep).values() for row in some], return_names(sweep)
    largest = max(abs(row[name] or 0) for row in rows for name in names) or 1
    form = f".{max(0, 2 - floor(log10(largest)))}f"

    def with_interval(row: Row, name: str) -> str:
        return "failed" if row["failure"] else f"{row[name]:{form}} ± {row[f'{name}_high'] - row[name]:{form}}"

    forms = {"error": ".2g", "novelty": ".2f", "falls": ".0%", "fall_step": ".0f"}
    forms = {name: form for name, form in forms.items() if any(row[name] is not None for row in rows)}
    cells = [
        [
            *(row["parameter"], row["text"], "yes" if row["in_range"] else "no"),
            *(with_interval(row, name) for name in names),
            *(number(row[name], form) for name, form in forms.items()),
        ]
        for row in rows
    ]
    note = f"Returns are means over {sweep['request']['repeats']} episodes ± half their 95% interval (Student's t). "
    note += f"The baseline task has {baseline_text(sweep)}."
    headers = ["parameter", "value", "in range", *names.values(), *(name.replace("_", " ") for name in forms)]
    return Sheet(f"Sweep: {sweep['env']} ({sweep['request']['planner']})", headers, 1, cells, note)


def return_names(sweep: Sweep) -> dict[str, str]:
    names = {"no_context_return": "no context", "return": "after one episode"}
    episodes = sweep["request"]["episodes"]
    return names | ({"learned_return": f"after learning from {episodes}"} if episodes else {})


def baseline_text(sweep: Sweep) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in sweep["baseline"]["task"].items())


def verdicts(sweep: Sweep) -> dict[str, str]:
    """For each parameter: how far the return holds, and what gives way first."""
    base = summary(sweep["baseline"])
    return {
        name: f"{name}: {_verdict(rows, base, sweep['baseline']['task'][name])}"
        for name, rows in sweep_rows(sweep).items()
    }


def _verdict(rows: Sequence[Row], base: Row, start: float) -> str:
    ran = [row for row in rows if not row["failure"]]
    failed = f" It could not be run at {_listed([row for row in rows if row['failure']])}." * (len(ran) < len(rows))
    if base["failure"] or not ran:
        return f"there is no verdict, as {'the baseline' if ran else 'every'} task failed.{failed}"
    if base["return"] <= base["random_return"]:
        return f"the agent does no better than random actions even in the baseline task.{failed}"

    def holds(row: Row, name: str = "return") -> bool:
        random = min(row["random_return"], base["random_return"])
        return row[name] >= base["return"] - LOST * (base["return"] - random)

    held, breaks = [row for row in ran if row["value"] == start], []
    for side in ([row for row in ran if row["value"] < start][::-1], [row for row in ran if row["value"] > start]):
        count = next((place for place, row in enumerate(side) if not holds(row)), len(side))
        held += side[:count]
        if count < len(side):
            breaks.append(_cause(side[count], base))
    values = [row["text"] for row in ran if row in held]
    reach = " to ".join(dict.fromkeys(values[:1] + values[-1:]))
    said = f"the return holds {'from' if len(values) > 1 else 'at'} {reach}" if held else "the return gives way at once"
    said += "".join(f"; {cause}" for cause in breaks) or ", which is all that was tried"
    if again := [row for row in ran if row not in held and holds(row)]:
        said += f". It holds again at {_listed(again)}"
    if breaks and base["learned_return"] is not None:
        mended = [row for row in ran if not holds(row) and holds(row, "learned_return")]
        said += f". Learning restores it {f'at {_listed(mended)}' if mended else 'nowhere'}"
    return f"{said}.{failed}"


def _cause(last: Row, base: Row) -> str:
    """At the first value at which the return gives way."""
    place = f"at {last['text']}" + ", inside the training range," * last["in_range"]
    if base["error"] is None:
        return f"{place} it gives way"
    part = "model" if last["error"] > GROWN * max(base["error"], EXACT) else "policy"
    return f"{place} the {part} gives way first (model error {last['error']:.2g}, against {base['error']:.2g})"


def _listed(rows: Sequence[Row]) -> str:
    return ", ".join(row["text"] for row in rows)
