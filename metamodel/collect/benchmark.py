"""A family with its drawn tasks. True task parameters live here, for the collector, the oracle and plots."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..config import Config
from ..envs import Family, Split
from ..envs.registry import find_family, find_split
from ..envs.tasks import draw_tasks
from ..seeds import numpy_rng
from .behaviour import Told

FULL_SCALE_FEATURES = 8  # more features than this are shrunk, so that they do not drown the observation


@dataclass(frozen=True)
class Benchmark:
    family: Family
    split: Split
    tasks: dict[str, np.ndarray]
    """[tasks, numbers] for each set: `train`, `validation`, `iid` and each of the split's test ranges."""
    scale: np.ndarray
    """The tasks by which a behaviour policy's features are standardised."""

    @staticmethod
    def of(config: Config) -> "Benchmark":
        settings = config.tasks
        custom = Split(settings.train, settings.ood, settings.move_all, settings.tied, settings.further)
        family = find_family(config.env, custom)
        split = find_split(family, config.split, custom)
        family.spaces  # noqa: B018 - refuses unsupported spaces and missing extras before any work
        counts = {"train": settings.train_count, "validation": settings.validation_count, "iid": settings.test_count}
        counts |= dict.fromkeys(split.test_ranges, settings.test_count)
        tasks = {
            name: draw_tasks(family, split, count, numpy_rng(settings.seed, "tasks", name), name)
            for name, count in counts.items()
        }
        scale = shipped_scale(family) if config.collect.policies == "shipped" else tasks["train"]
        return Benchmark(family, split, tasks, scale)

    def features(self, name: str) -> Tensor:
        """What a behaviour policy is told of each task in a set."""
        return scaled_features(self.family, self.scale, self.tasks[name])

    def told(self, name: str) -> Told:
        return Told(self.tasks[name], self.features(name))


def shipped_scale(family: Family) -> np.ndarray:
    """So many tasks that they stand for the whole training range."""
    return draw_tasks(family, family.splits["ood"], 2000, numpy_rng("features"))


def scaled_features(family: Family, scale: np.ndarray, tasks: np.ndarray) -> Tensor:
    known = family.features(scale)
    spread = np.where(known.std(0) > 1e-9, known.std(0), 1) * max(1, known.shape[1] / FULL_SCALE_FEATURES) ** 0.5
    return torch.tensor((family.features(tasks) - known.mean(0)) / spread, dtype=torch.float32)
