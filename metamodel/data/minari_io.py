"""Minari datasets, one a task. They are opened by path, never by id, so nothing reaches ~/.minari or the network."""

import re
import shutil
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from numpy.typing import ArrayLike

from ..errors import MetamodelError
from .arrays import as_transitions
from .logs import Logs, Transitions
from .order import jumps
from .stored import StoredTask, blaming, natural_order, visible

METADATA = "data/metadata.json"
DEEPEST_ID = 3  # as in D4RL/door/human-v2


def require_minari() -> ModuleType:
    try:
        import minari
    except ImportError as error:
        raise MetamodelError("Minari datasets need the Minari library: pip install 'minari[hdf5]>=0.5.3'") from error
    return minari


def find_tasks(folder: Path) -> list[StoredTask]:
    if (folder / METADATA).exists():
        return [_measure(folder.name, folder)]
    found = [path for depth in range(1, DEEPEST_ID + 1) for path in visible(folder, "*/" * depth + METADATA)]
    names = sorted((path.parents[1].relative_to(folder).as_posix() for path in found), key=natural_order)
    return [_measure(name, folder / name) for name in names]


def export_minari(logs: Logs, folder: Path, name: str, action_low: ArrayLike, action_high: ArrayLike) -> None:
    """Writes task `i` as the dataset `{name}-task{i}-v0` in `folder`, in place of any earlier export of that name."""
    minari = require_minari()
    name = re.sub(r"[^-\w]+", "_", name)
    width = logs.data.action.shape[1]
    low, high = (np.full(width, bound, np.float32) for bound in (action_low, action_high))
    spaces = Box(-np.inf, np.inf, (logs.data.obs.shape[1],), np.float32), Box(low, high)
    folder = folder.resolve()  # Minari joins a relative path to itself when it adds up file sizes
    folder.mkdir(parents=True, exist_ok=True)
    # Written out of sight, or an interrupted export would read as a whole one with fewer tasks.
    with TemporaryDirectory(prefix=".partial-", dir=folder) as staging:
        for index, task in enumerate(logs.to("cpu").tasks()):
            dataset = Path(staging, f"{name}-task{index}-v0")
            dataset.mkdir()
            storage = minari.dataset.minari_storage.MinariStorage.new(dataset / "data", *spaces)
            storage.update_metadata({"dataset_id": dataset.name, "minari_version": minari.__version__})
            storage.update_episodes(minari.data_collector.EpisodeBuffer(**episode) for episode in _episodes(task))
        for earlier in visible(folder):
            if re.fullmatch(rf"{name}-task\d+-v0", earlier.name):
                shutil.rmtree(earlier)
        for dataset in visible(Path(staging)):
            dataset.rename(folder / dataset.name)


def _episodes(task: Transitions) -> list[dict[str, Any]]:
    obs, action, reward, next_obs, terminated, truncated = (column.numpy() for column in task)
    # Minari stores each observation once, so a gap in the log has to end an episode.
    truncated = (truncated | jumps(obs, next_obs)) & ~terminated
    stops = np.flatnonzero(terminated | truncated) + 1
    return [
        {
            "observations": np.vstack([obs[start:stop], next_obs[stop - 1]]),
            "actions": action[start:stop],
            "rewards": reward[start:stop],
            "terminations": terminated[start:stop],
            "truncations": truncated[start:stop],
            "infos": {},
        }
        for start, stop in zip([0, *stops[:-1]], stops, strict=True)
    ]


def _measure(name: str, folder: Path) -> StoredTask:
    storage_type = require_minari().dataset.minari_storage.MinariStorage
    with blaming(folder):
        # Minari would find missing spaces by making the environment, which imports whatever the file names.
        if not {"observation_space", "action_space"} <= storage_type.read_raw_metadata(folder / "data").keys():
            raise MetamodelError(f"{folder / METADATA}: missing observation_space or action_space")
        storage = storage_type.read(folder / "data")
        rows = storage.total_steps
    for kind, space in (("observations", storage.observation_space), ("actions", storage.action_space)):
        if not isinstance(space, Box) or len(space.shape) != 1:
            raise MetamodelError(
                f"{folder}: {kind} must be a flat Box, not {space}: images, dicts and discrete spaces are not supported"
            )
    shapes = {"obs": (rows, *storage.observation_space.shape), "action": (rows, *storage.action_space.shape)}
    return StoredTask(name, folder, rows, shapes | {"reward": (rows,)}, partial(_load, folder, storage, rows))


def _load(folder: Path, storage: Any, rows: int) -> Transitions:
    with blaming(folder):
        episodes = [
            as_transitions(
                f"{folder}, episode {episode['id']}",
                obs=episode["observations"][:-1],
                action=episode["actions"],
                reward=episode["rewards"],
                next_obs=episode["observations"][1:],
                terminated=episode["terminations"],
                truncated=episode["truncations"],
                logged=True,
            )
            for episode in storage.get_episodes(range(storage.total_episodes))
        ]
        held = sum(episode.size for episode in episodes)
        if not held:
            raise MetamodelError(f"{folder} holds no episodes")
        if held > rows:
            raise MetamodelError(f"{folder} holds {held} steps, but its metadata.json counts {rows}")
        return Transitions.join(episodes)
