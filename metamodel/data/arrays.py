"""Turn a user's arrays into checked transitions."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from ..errors import MetamodelError
from ..planners.checks import real_numbers
from .doubts import check_rounding, doubt
from .glitches import array_place, without_glitches, without_rows
from .logs import Logs, Transitions
from .order import in_time_order
from .steps import Columns, known_steps, with_flags
from .stored import Shape, count_numbers

Array = ArrayLike | torch.Tensor

MIN_ROWS = 8
MAX_NUMBERS = 2_000_000_000  # 8 GB as float32

# Ours first, then D4RL's and Minari's.
SPELLINGS = {
    "obs": ("obs", "observations"),
    "action": ("action", "actions"),
    "reward": ("reward", "rewards"),
    "next_obs": ("next_obs", "next_observations"),
    "terminated": ("terminated", "terminals", "terminations"),
    "truncated": ("truncated", "timeouts", "truncations"),
    "exogenous": ("exogenous",),
}


def as_transitions(
    source: str,
    obs: Array,
    action: Array,
    reward: Array | None,
    next_obs: Array,
    terminated: Array | None = None,
    truncated: Array | None = None,
    exogenous: Array | None = None,
    logged: bool = False,
) -> Transitions:
    """Checked float32 rows on the CPU, which may share memory with the arguments.

    Without `truncated`, an episode also ends wherever `next_obs` is not the following row's `obs`.
    Without `reward`, it is 0. `exogenous` [rows, k] is appended to `obs`, and the following row's to `next_obs`.
    `logged` rows may hold a few values that are not finite, which `without_flaws` is to take out.
    """
    given = dict(zip(SPELLINGS, (obs, action, reward, next_obs, terminated, truncated, exogenous), strict=True))
    absent = [name for name in ("reward", "terminated", "truncated", "exogenous") if given[name] is None]
    return transitions_of(_columns(source, given, {name: name for name in given if name not in absent}, logged))


def logs_from_arrays(tasks: Sequence[Mapping[str, Array]]) -> Logs:
    """One mapping a task, with our key names or D4RL's. Other keys are ignored."""
    if (
        not isinstance(tasks, Collection)
        or not getattr(tasks, "ndim", 1)
        or isinstance(tasks, Mapping)
        or not all(isinstance(task, Mapping) for task in tasks)
    ):
        raise MetamodelError("the data must be a path, a data frame, or a list with one dict of arrays a task")
    if not len(tasks):
        raise MetamodelError("the data holds no tasks")
    checked, shapes = {}, {}
    for source, task in ((f"data[{index}]", task) for index, task in enumerate(tasks)):
        checked[source] = from_named(source, task)
        shapes[source] = {name: np.shape(task[key]) for name, key in find_keys(source, task).items()}
    check_size("the data", sum(map(count_numbers, shapes.values())))
    rows = sum(task.size for task in checked.values())
    return without_flaws(gather(checked.items(), rows, exogenous_width(shapes)), [*shapes])


def find_keys(source: str, keys: Collection[str]) -> dict[str, str]:
    """For each of our columns, the key that holds it."""
    found = {}
    for name, spellings in SPELLINGS.items():
        present = [key for key in spellings if key in keys]
        if len(present) > 1:
            raise MetamodelError(f"{source}: {' and '.join(present)} name the same array; keep one")
        if present:
            found[name] = present[0]
    needed = ["obs", "action"]
    if "terminated" not in found and "truncated" not in found:
        needed.append("next_obs")  # nothing else would show where episodes end
    if missing := [" or ".join(SPELLINGS[name]) for name in needed if name not in found]:
        held = ", ".join(sorted(map(str, keys))) or "nothing"
        raise MetamodelError(f"{source}: missing {'; '.join(missing)} (it holds {held})")
    return found


def named_columns(source: str, arrays: Mapping[str, Any], suffix: str = "") -> Columns:
    """Of one task's log, from arrays under any known spelling. Only those arrays are fetched from the mapping."""
    columns = _columns(source, arrays, find_keys(source, arrays), logged=True, suffix=suffix)
    return in_time_order(source, columns) if "next_obs" in columns else columns


def from_named(source: str, arrays: Mapping[str, Any]) -> Transitions:
    """One task's steps. Its resets are looked for, unless it has a time limit's flag or a jump to show them."""
    columns = with_flags(named_columns(source, arrays))
    steps = known_steps(columns, lambda row: f"{source}: row {row}", marked=bool(columns["truncated"][:-1].any()))
    if not len(steps["obs"]):
        raise MetamodelError(f"{source}: next_obs is missing, and cannot be rebuilt because every row ends an episode")
    return transitions_of(steps)


def transitions_of(columns: Columns) -> Transitions:
    """With the exogenous inputs after the observations."""
    columns = with_flags(columns)
    columns.setdefault("reward", np.zeros(len(columns["obs"]), np.float32))
    if (inputs := columns.pop("exogenous", None)) is not None:
        goes_on = ~(columns["terminated"] | columns["truncated"])
        columns["obs"] = np.hstack([columns["obs"], inputs])
        columns["next_obs"] = np.hstack([columns["next_obs"], inputs[np.arange(len(inputs)) + goes_on]])
    return Transitions(**{name: torch.from_numpy(column) for name, column in columns.items()})


def without_flaws(logs: Logs, sources: Sequence[str]) -> Logs:
    """Less the steps that hold NaN, an infinity or a glitch. The rest move up within the logs' own memory."""
    offsets = [0]
    for source, task in zip(sources, logs.tasks(), strict=True):
        finite = torch.stack([column.reshape(task.size, -1).isfinite().all(1) for column in task[:4]]).all(0)
        place = partial(array_place, source, rows=finite.nonzero()[:, 0])
        kept = without_glitches(source, without_rows(task, ~finite), place)
        _check_length(source, kept)
        offsets.append(offsets[-1] + kept.size)
        for whole, part in zip(logs.data, kept, strict=True):
            whole.numpy()[offsets[-2] : offsets[-1]] = part.numpy()  # NumPy copes with the overlap
    return Logs(logs.data.rows(slice(offsets[-1])), torch.tensor(offsets), logs.exogenous)


def gather(tasks: Iterable[tuple[str, Transitions]], most_rows: int, exogenous: int = 0) -> Logs:
    """Copies (source, task) pairs into one allocation as they come, so that the data is never held twice."""
    offsets = [0]
    for source, task in tasks:
        _check_length(source, task)
        if len(offsets) == 1:
            first = source
            data = Transitions(*(column.new_empty(most_rows, *column.shape[1:]) for column in task))
        check_widths(source, task, first, data)
        offsets.append(offsets[-1] + task.size)
        for whole, part in zip(data, task, strict=True):
            whole[offsets[-2] : offsets[-1]] = part
        del task, part  # or they would live on while the next task loads
    return Logs(data.rows(slice(offsets[-1])), torch.tensor(offsets), exogenous)


def check_widths(source: str, rows: Transitions, other_source: str, other: Transitions) -> None:
    for name in ("obs", "action"):
        width, expected = getattr(rows, name).shape[1], getattr(other, name).shape[1]
        if width != expected:
            raise MetamodelError(f"{source}: {name} has {width} columns, but {expected} in {other_source}")


def exogenous_width(tasks: Mapping[str, Mapping[str, Shape]]) -> int:
    """From the shapes of each source's columns. All must have the same such inputs, and all or none rewards."""
    widths = {source: prod(held["exogenous"][1:]) if "exogenous" in held else 0 for source, held in tasks.items()}
    first, rewarded = next(iter(tasks)), [source for source, held in tasks.items() if "reward" in held]
    for source, width in widths.items():
        if rewarded and "reward" not in tasks[source]:
            raise MetamodelError(f"{source}: missing reward or rewards, which {rewarded[0]} has")
        if width != widths[first]:
            raise MetamodelError(f"{source}: exogenous has {width} columns, but {widths[first]} in {first}")
    return widths[first]


def check_size(source: str, numbers: int, at_least: bool = False) -> None:
    if numbers > MAX_NUMBERS:
        raise MetamodelError(
            f"{source} is too large: {'over ' * at_least}{4 * numbers / 1e9:,.1f} GB as float32, and the limit is "
            f"{4 * MAX_NUMBERS / 1e9:g} GB. Keep fewer episodes of each task"
        )


def _check_length(source: str, task: Transitions) -> None:
    if task.size < MIN_ROWS:
        raise MetamodelError(f"{source}: a task needs at least {MIN_ROWS} transitions, and this has {task.size}")


def _columns(
    source: str, arrays: Mapping[str, Any], keys: Mapping[str, str], logged: bool, suffix: str = ""
) -> Columns:
    """Columns of equal length. Messages use the keys as the user spelled them, with `suffix` if they are files."""
    columns = {name: _column(f"{source}: {key}{suffix}", name, arrays[key], logged) for name, key in keys.items()}
    if len({len(column) for column in columns.values()}) > 1:
        lengths = ", ".join(f"{keys[name]} has {len(column)}" for name, column in columns.items())
        raise MetamodelError(f"{source}: the arrays must have the same number of rows, but {lengths}")
    widths = [columns[name].shape[1] for name in ("obs", "next_obs") if name in columns]
    if widths[0] != widths[-1]:
        raise MetamodelError(f"{source}: obs has {widths[0]} columns, but next_obs has {widths[-1]}")
    return columns


def _column(label: str, name: str, values: Array, logged: bool) -> np.ndarray:
    array = real_numbers(label, values)
    if not array.size:
        raise MetamodelError(f"{label} is empty (shape {list(array.shape)})")
    if name in ("obs", "action", "next_obs", "exogenous"):
        if array.ndim not in (1, 2):
            raise MetamodelError(f"{label} must have shape [rows, columns], not {list(array.shape)}")
        return _float32(label, array.reshape(len(array), -1), logged)
    if not array.ndim or array.shape[1:] not in ((), (1,)):
        raise MetamodelError(f"{label} must have shape [rows] or [rows, 1], not {list(array.shape)}")
    return _float32(label, array.reshape(-1), logged) if name == "reward" else _flags(label, array.reshape(-1))


def _float32(label: str, array: np.ndarray, logged: bool) -> np.ndarray:
    with np.errstate(over="ignore"):
        cast = np.require(array, np.float32, ["C", "A", "W"])
    if not (finite := np.isfinite(cast)).all():
        place = np.unravel_index(finite.argmin(), cast.shape)
        value = array[place]
        cause = "NaN" if np.isnan(value) else "infinity" if np.isinf(value) else f"{value:g}, too large for float32,"
        flaw = f"{label} holds {cause} at row {', column '.join(map(str, place))}"
        if not logged or finite.reshape(len(cast), -1).all(1).mean() < 0.5:
            raise MetamodelError(flaw)
        doubt(flaw, "steps that hold such a value are left out")
    if logged:
        check_rounding(label, array)
    return cast


def _flags(label: str, array: np.ndarray) -> np.ndarray:
    flags = array != 0
    if (wrong := flags != array).any():
        row = wrong.argmax()
        value = "NaN" if np.isnan(array[row]) else array[row]
        raise MetamodelError(f"{label} must hold only 0 and 1, but holds {value} at row {row}")
    return flags
