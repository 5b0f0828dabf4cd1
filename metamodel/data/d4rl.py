"""One .npz or HDF5 file a task, with D4RL's key names."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from zipfile import ZipFile

import h5py
import numpy as np
import torch

from ..errors import MetamodelError
from .arrays import SPELLINGS, find_keys, from_named
from .endings import mark_time_limits
from .logs import Logs, Transitions
from .stored import Shape, StoredTask, blaming, npy_shape, visible

SUFFIXES = (".npz", ".h5", ".hdf5")
KEYS = [key for spellings in SPELLINGS.values() for key in spellings]


def find_tasks(place: Path) -> list[StoredTask]:
    """In a folder, or of one file. A file with none of the known arrays, such as a saved normaliser, is no task."""
    tasks: dict[str, StoredTask] = {}
    for path in visible(place, "**/*") if place.is_dir() else [place]:
        if path.suffix.lower() not in SUFFIXES or path.is_dir():
            continue
        with blaming(path):
            held = _npz_shapes(path) if path.suffix.lower() == ".npz" else _hdf5_shapes(path)
        if held.keys().isdisjoint(KEYS):
            continue
        if place not in (path, path.parent):
            raise MetamodelError(
                f"{path} lies in a folder below {place}, whose files are the tasks. Move it up, or out"
            )
        if path.stem in tasks:
            raise MetamodelError(f"{tasks[path.stem].path} and {path} are two files for one task; keep one")
        shapes = {name: held[key] for name, key in find_keys(str(path), held).items()}
        tasks[path.stem] = StoredTask(path.stem, path, sum(shapes["obs"][:1]), shapes, partial(_load, path))
    return list(tasks.values())


def _npz_shapes(path: Path) -> Mapping[str, Shape]:
    with ZipFile(path) as archive:
        members = [member for member in archive.namelist() if member.endswith(".npy")]
        return {member.removesuffix(".npy"): npy_shape(archive.open(member)) for member in members}


def _hdf5_shapes(path: Path) -> Mapping[str, Shape]:
    with h5py.File(path, "r") as file:
        for key in KEYS:
            if isinstance(file.get(key), h5py.Group):
                raise MetamodelError(f"{path}: {key} is a group of arrays; join them into one [rows, columns] array")
        return {key: item.shape for key, item in file.items() if isinstance(item, h5py.Dataset)}


def _load(path: Path) -> Transitions:
    read = partial(np.load, allow_pickle=False) if path.suffix.lower() == ".npz" else h5py.File
    with blaming(path), read(path) as arrays:
        task = from_named(str(path), arrays)
        if "mc_rewards" in arrays:  # MACAW's buffers set `terminals` at the time limit too
            mark_time_limits(path, Logs(task, torch.tensor([0, task.size])))
        return task
