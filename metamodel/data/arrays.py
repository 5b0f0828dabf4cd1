"""Turn a user's arrays into checked transitions."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from ..errors import MetamodelError
from ..planners.checks import real_numbers
from .doubts import check_rounding, doubt, in_time_order, unflagged_time_limits
from .logs import Logs, Transitions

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
) -> Transitions:
    """Checked float32 rows on the CPU, which may share memory with the arguments.

    Without `truncated`, an episode also ends wherever `next_obs` is not the following row's `obs`.
    Without `reward`, it is 0. `exogenous` [rows, k] is appended to `obs`, and the following row's to `next_obs`.
    """
    given = dict(zip(SPELLINGS, (obs, action, reward, next_obs, terminated, truncated, exogenous), strict=True))
    absent = [name for name in ("reward", "terminated", "truncated", "exogenous") if given[name] is None]
    return _transitions(source, _columns(source, given, {name: name for name in given if name not in absent}))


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
    check_rewarded({f"data[{index}]": task for index, task in enumerate(tasks)})
    checked = [(f"data[{index}]", from_named(f"data[{index}]", task)) for index, task in enumerate(tasks)]
    check_size("the data", sum(column.numel() for _, task in checked for column in task[:4]))
    shapes = {f"data[{index}]": np.shape(task.get("exogenous", ())) for index, task in enumerate(tasks)}
    return gather(checked, sum(task.size for _, task in checked), exogenous_width(shapes))


def jumps(obs: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
    """[rows] whether the log goes on from another state than this row reached, or not at all."""
    return np.append((next_obs[:-1] != obs[1:]).any(axis=1), True)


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


def from_named(source: str, arrays: Mapping[str, Any], suffix: str = "") -> Transitions:
    """One task from arrays under any known spelling. Only those arrays are fetched from the mapping."""
    columns = _columns(source, arrays, find_keys(source, arrays), suffix)
    return _transitions(source, (in_time_order if "next_obs" in columns else _with_next_obs)(source, columns))


def gather(tasks: Iterable[tuple[str, Transitions]], most_rows: int, exogenous: int = 0) -> Logs:
    """Copies (source, task) pairs into one allocation as they come, so that the data is never held twice."""
    offsets = [0]
    for source, task in tasks:
        if task.size < MIN_ROWS:
            raise MetamodelError(f"{source}: a task needs at least {MIN_ROWS} transitions, and this has {task.size}")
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


def exogenous_width(shapes: Mapping[str, tuple[int, ...]]) -> int:
    """The one that all sources share, from the shapes of their exogenous inputs: (0,) where there are none."""
    widths = {source: prod(shape[1:]) if any(shape) else 0 for source, shape in shapes.items()}
    first, expected = next(iter(widths.items()))
    for source, width in widths.items():
        if width != expected:
            raise MetamodelError(f"{source}: exogenous has {width} columns, but {expected} in {first}")
    return expected


def check_rewarded(tasks: Mapping[str, Collection[str]]) -> None:
    """From the keys of each source. Zeros may stand in for the rewards of all tasks, but not of some."""
    sources = {any(key in keys for key in SPELLINGS["reward"]): source for source, keys in reversed([*tasks.items()])}
    if len(sources) > 1:
        raise MetamodelError(f"{sources[False]}: missing reward or rewards, which {sources[True]} has")


def check_size(source: str, numbers: int, at_least: bool = False) -> None:
    if numbers > MAX_NUMBERS:
        raise MetamodelError(
            f"{source} is too large: {'over ' * at_least}{4 * numbers / 1e9:,.1f} GB as float32, and the limit is "
            f"{4 * MAX_NUMBERS / 1e9:g} GB. Keep fewer episodes of each task"
        )


def _transitions(source: str, columns: dict[str, np.ndarray]) -> Transitions:
    if columns["obs"].shape != columns["next_obs"].shape:
        raise MetamodelError(
            f"{source}: obs has {columns['obs'].shape[1]} columns, but next_obs has {columns['next_obs'].shape[1]}"
        )
    columns.setdefault("reward", np.zeros(len(columns["obs"]), np.float32))
    ended = columns.setdefault("terminated", np.zeros(len(columns["obs"]), bool))
    if "truncated" not in columns:
        columns["truncated"] = jumps(columns["obs"], columns["next_obs"])
    columns["truncated"] = np.append(columns["truncated"][:-1], True) & ~ended
    if (inputs := columns.pop("exogenous", None)) is not None:
        goes_on = ~(ended | columns["truncated"])
        columns["obs"] = np.hstack([columns["obs"], inputs])
        columns["next_obs"] = np.hstack([columns["next_obs"], inputs[np.arange(len(inputs)) + goes_on]])
    return Transitions(**{name: torch.from_numpy(column) for name, column in columns.items()})


def _with_next_obs(source: str, columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """An episode's last row has no known outcome: it is dropped, and the row before it takes over its flags."""
    unset = np.zeros(len(columns["obs"]), bool)
    terminated = columns.get("terminated", unset)
    has_limits = columns.get("truncated", unset).any()
    last = terminated | (
        columns["truncated"] if has_limits else unflagged_time_limits(source, columns["obs"], terminated)
    )
    last[-1] = True
    kept = np.flatnonzero(~last)
    if not len(kept):
        raise MetamodelError(f"{source}: next_obs is missing, and cannot be rebuilt because every row ends an episode")
    if terminated.any() and "reward" in columns:
        doubt(source, "without next_obs, the last row of each episode is dropped, with the reward that ended it")
    following = {"next_obs": columns["obs"], "terminated": terminated, "truncated": last}
    return {name: columns[name][kept] for name in ("obs", "action", "reward", "exogenous") if name in columns} | {
        name: column[kept + 1] for name, column in following.items()
    }


def _columns(
    source: str, arrays: Mapping[str, Any], keys: Mapping[str, str], suffix: str = ""
) -> dict[str, np.ndarray]:
    """Columns of equal length. Messages use the keys as the user spelled them, with `suffix` if they are files."""
    columns = {name: _column(f"{source}: {key}{suffix}", name, arrays[key]) for name, key in keys.items()}
    if len({len(column) for column in columns.values()}) > 1:
        lengths = ", ".join(f"{keys[name]} has {len(column)}" for name, column in columns.items())
        raise MetamodelError(f"{source}: the arrays must have the same number of rows, but {lengths}")
    return columns


def _column(label: str, name: str, values: Array) -> np.ndarray:
    array = real_numbers(label, values)
    if not array.size:
        raise MetamodelError(f"{label} is empty (shape {list(array.shape)})")
    if name in ("obs", "action", "next_obs", "exogenous"):
        if array.ndim not in (1, 2):
            raise MetamodelError(f"{label} must have shape [rows, columns], not {list(array.shape)}")
        return _finite_float32(label, array.reshape(len(array), -1))
    if not array.ndim or array.shape[1:] not in ((), (1,)):
        raise MetamodelError(f"{label} must have shape [rows] or [rows, 1], not {list(array.shape)}")
    return (_finite_float32 if name == "reward" else _flags)(label, array.reshape(-1))


def _finite_float32(label: str, array: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        cast = np.require(array, np.float32, ["C", "A", "W"])
    if not np.isfinite(cast).all():
        place = np.unravel_index(np.isfinite(cast).argmin(), cast.shape)
        value = array[place]
        cause = "NaN" if np.isnan(value) else "infinity" if np.isinf(value) else f"{value:g}, too large for float32,"
        where = ", column ".join(map(str, place))
        raise MetamodelError(f"{label} holds {cause} at row {where}")
    check_rounding(label, array, cast)
    return cast


def _flags(label: str, array: np.ndarray) -> np.ndarray:
    flags = array != 0
    if (wrong := flags != array).any():
        row = wrong.argmax()
        value = "NaN" if np.isnan(array[row]) else array[row]
        raise MetamodelError(f"{label} must hold only 0 and 1, but holds {value} at row {row}")
    return flags
