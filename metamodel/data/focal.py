"""The FOCAL and CSRO layout: a folder a task, holding one pickled array an episode."""

import re
from functools import partial
from pathlib import Path

import numpy as np

from ..errors import MetamodelError
from .arrays import as_transitions, check_widths
from .logs import Transitions
from .stored import StoredTask, blaming, npy_shape, visible

EPISODES = "trj_*.npy"
TASK_NAME = re.compile(r"goal_idx\d+")
STEP = re.compile(r"step(\d+)")


def find_tasks(folder: Path, allow_pickle: bool) -> list[StoredTask]:
    folders = [path for path in visible(folder, "*/") if any(path.glob(EPISODES)) or TASK_NAME.fullmatch(path.name)]
    if not folders and any(folder.glob(EPISODES)):
        folders = [folder]
    if folders and not allow_pickle:
        raise MetamodelError(
            f"{folder} is a FOCAL/CSRO dataset, whose files are pickled and can run any code when read. "
            "If you trust them, pass --allow-pickle"
        )
    return [_measure(path) for path in folders]


def _measure(folder: Path) -> StoredTask:
    paths = sorted(visible(folder, EPISODES), key=lambda path: [int(step) for step in STEP.findall(path.name)])
    if not paths:
        raise MetamodelError(f"{folder}: missing {EPISODES} files")
    rows = 0
    for path in paths:
        with blaming(path), path.open("rb") as file:
            shape = npy_shape(file)
        if len(shape) < 2 or shape[1] < 4:
            raise MetamodelError(f"{path} must hold rows of (obs, action, reward, next_obs), not shape {list(shape)}")
        rows += shape[0]
    first = _episode(paths[0])._asdict()  # a header does not tell its objects' sizes
    shapes = {name: (rows, *column.shape[1:]) for name, column in first.items()}
    return StoredTask(folder.name, folder, rows, shapes, partial(_load, paths))


def _load(paths: list[Path]) -> Transitions:
    episodes = [_episode(path) for path in paths]
    for path, episode in zip(paths, episodes, strict=True):
        check_widths(str(path), episode, str(paths[0]), episodes[0])
    return Transitions.join(episodes)


def _episode(path: Path) -> Transitions:
    with blaming(path):
        rows = np.load(path, allow_pickle=True)
    obs, action, reward, next_obs = (rows[:, column].tolist() for column in range(4))
    return as_transitions(str(path), obs, action, reward, next_obs, truncated=np.zeros(len(rows), bool), logged=True)
