"""How time and memory grow with ten times the tasks, the data or the context."""

import warnings
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import tomli_w
import torch

from metamodel import OutOfDepthWarning
from metamodel.collect.dataset import Dataset
from metamodel.data.logs import Transitions
from metamodel.meta_model import MetaModel

from .processes import measure
from .robot import HUSKY, SETTINGS
from .timing import Figure, Figures, in_turn

# The learning stages do a fixed number of updates, so short ones show any growth more clearly.
SHORT = ("model.probe_updates=100", "model.updates=300", "policy.updates=600", "imagination.updates=40")


def growing(model: MetaModel, dataset: Dataset) -> Figures:
    """`train --data` with short learning stages, one run each; and `condition`"""
    tasks, figures = dataset.logs.tasks(), {}
    longer = [Transitions.join([task] * 10) for task in tasks]
    for label, logs in {"the hopper's logs": tasks, "10 x its tasks": tasks * 10, "10 x its rows": longer}.items():
        with TemporaryDirectory() as name:
            (data := Path(name) / "data").mkdir()
            for index, task in enumerate(logs):
                np.savez(data / f"task{index}.npz", **{key: column.numpy() for key, column in task._asdict().items()})
            figures |= _cost(label, data)

    husky = pd.read_csv(HUSKY)
    for times in (1, 10):
        with TemporaryDirectory() as name:
            copies = [husky.assign(run=husky.run.astype(str) + f"-{copy}") for copy in range(times)]
            pd.concat(copies).to_csv(data := Path(name) / "husky.csv", index=False)
            (config := Path(name) / "husky.toml").write_text(tomli_w.dumps(SETTINGS))
            figures |= _cost(f"{times} x the Husky's logs", data, f"--config={config}")

    warnings.simplefilter("ignore", OutOfDepthWarning)
    for rows in (200, 2_000, 20_000):
        condition = partial(model.condition, *longer[0].rows(slice(-rows, None))[:4])
        figures[f"a context of {rows:,} rows: s"] = Figure.of(in_turn({"": condition}, rounds=3)[""])
        figures[f"a context of {rows:,} rows: peak MB"] = Figure.of([_peak_of_tensors(condition)])
    return figures


def _cost(label: str, data: Path, *more: str) -> Figures:
    flags = f"--data={data}", f"--out={data.parent}/run", "--workers=0", *more, *(f"--set={each}" for each in SHORT)
    seconds, peak = measure("-m", "metamodel", "train", *flags)
    size = sum(path.stat().st_size for path in (data.iterdir() if data.is_dir() else [data])) / 1e6
    return {f"{label}: {key}": Figure.of([x]) for key, x in (("MB", size), ("s", seconds), ("peak MB", peak))}


def _peak_of_tensors(work: partial) -> float:
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    return np.cumsum([event.self_cpu_memory_usage for event in events]).max() / 1e6
