"""The UNICORN and CORRO layout: a folder a task, holding one .npy file a column."""

import re
from functools import partial
from math import prod
from pathlib import Path

import numpy as np

from ..errors import MetamodelError
from .arrays import named_columns, transitions_of
from .endings import mark_terminations, mark_time_limits
from .logs import Logs, Transitions
from .order import jumps
from .stored import StoredTask, blaming, npy_shape, visible

FILES = {"obs": "obs", "action": "actions", "reward": "rewards", "next_obs": "next_obs", "terminated": "terminals"}
TASK_NAME = re.compile(r"(seed_\d+_)?goal(_-?\d[\d.e-]*)+")


def find_tasks(folder: Path) -> list[StoredTask]:
    # A folder that is named like a task and holds nothing is a failed run, to be reported and not passed over.
    held = {path.parent for stem in FILES.values() for path in visible(folder, f"*/{stem}.npy")}
    folders = [path for path in visible(folder, "*/") if path in held or TASK_NAME.fullmatch(path.name)]
    if not folders and (folder / "obs.npy").exists():
        folders = [folder]
    return [_measure(path) for path in folders]


def mend_flags(source: Path, logs: Logs) -> None:
    """The released walker data never sets `terminals`. Tasks of one size were cut there, in mid-episode."""
    if logs.data.terminated.any():
        mark_time_limits(source, logs)
    elif logs.episodes[1].median() > 1:
        mark_terminations(source, logs, whole_episodes=len(logs.offsets.diff().unique()) > 1)


def _measure(folder: Path) -> StoredTask:
    paths = {name: folder / f"{stem}.npy" for name, stem in FILES.items()}
    if missing := [path.name for path in paths.values() if not path.exists()]:
        raise MetamodelError(f"{folder}: missing {', '.join(missing)}")
    shapes = {}
    for name, path in paths.items():
        with blaming(path), path.open("rb") as file:
            shapes[name] = npy_shape(file)
    leading = shapes["obs"][: 2 if len(shapes["obs"]) == 3 else 1]
    for name, shape in shapes.items():
        if shape[: len(leading)] != leading:
            raise MetamodelError(
                f"{paths[name]} has shape {list(shape)}, whose rows do not match {list(shapes['obs'])} in obs.npy"
            )
    return StoredTask(folder.name, folder, prod(leading), shapes, partial(_load, folder, leading))


def _load(folder: Path, leading: tuple[int, ...]) -> Transitions:
    arrays = {}
    for stem in FILES.values():
        with blaming(path := folder / f"{stem}.npy"):
            array = np.load(path, allow_pickle=False)
        if len(leading) == 2:  # [steps, episodes, ...] -> [episodes * steps, ...]
            array = array.swapaxes(0, 1).reshape(prod(leading), *array.shape[2:])
        arrays[stem] = array
    task = transitions_of(named_columns(str(folder), arrays, suffix=".npy"))

    terminated, truncated = task.terminated.numpy(), task.truncated.numpy()
    ends = jumps(task.obs.numpy(), task.next_obs.numpy())
    if len(leading) == 2:
        ends[leading[0] - 1 :: leading[0]] = True
    # CORRO sets `terminals` at every step spent in a goal, while the episode goes on.
    if ends[:-1].any():
        terminated &= ends
    truncated[:] = ends & ~terminated
    return task
