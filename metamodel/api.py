"""`metamodel.load` and `metamodel.train`."""

import os
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from numpy.typing import ArrayLike

from .methods.model_free import Trained, load_trained
from .storage import sole_writer


def load(path: str | os.PathLike, device: torch.device | str = "cpu") -> Trained:
    """The model of a finished run, or by its name one that ships in the package: `hopper_param`."""
    shipped = Path(str(files("metamodel.configs") / "pretrained")) / f"{path}.safetensors"
    is_name = isinstance(path, str) and path.isidentifier() and not Path(path, "config.toml").exists()
    return load_trained(shipped if is_name and shipped.exists() else Path(path), device)


def train(
    out: str | os.PathLike,
    *,
    data: str | os.PathLike | Sequence[Mapping[str, ArrayLike]] | None = None,
    workers: int = 0,
    ray_address: str | None = None,
    device: str = "cpu",
    allow_pickle: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> Trained:
    """`metamodel train` from Python. `data` is a path, or one mapping of arrays for each task.

    `settings` are those of a config file, with a dict for a section: `env="point_goal", model={"updates": 500}`.
    """
    from .report.page import write_report
    from .run import pipeline
    from .run.sources import FROM_PYTHON, resumed_config

    arrays = None if isinstance(data, str | os.PathLike) else data
    source = {} if data is None else {"data": FROM_PYTHON if arrays is not None else str(data)}
    resources = pipeline.Resources(workers, ray_address, device, quiet)
    pipeline.train(resumed_config(Path(out), settings, source), Path(out), resources, arrays, allow_pickle)
    with sole_writer(Path(out)):
        write_report(Path(out))
    return load(out, device)
