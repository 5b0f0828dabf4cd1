"""Where a run's work takes place."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from ..config import Config
from ..envs.registry import named_modules
from ..workers import Workers, open_workers
from .folder import Listener


@dataclass(frozen=True)
class Resources:
    """Where the work runs. On a CPU, none of it changes the results."""

    workers: int = 0
    ray_address: str | None = None
    device: str = "cpu"
    quiet: bool = False
    cache: Path | None = None
    """Of datasets, if not the user's."""
    stages: Path | None = None
    """Where runs share their finished stages of learning."""
    tensorboard: bool = False
    callback: Listener | None = None

    @contextmanager
    def open(self, *configs: Config, agent: str | None = None) -> Iterator[Workers]:
        modules = {module for config in configs for module in named_modules(config.env, config.method, agent or "")}
        threads = torch.get_num_threads()
        torch.set_num_threads(configs[0].threads)
        try:
            with open_workers(self.workers, self.ray_address, sorted(modules)) as workers:
                yield workers
        finally:
            torch.set_num_threads(threads)
