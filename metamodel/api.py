"""`metamodel.load` and `metamodel.train`."""

import os
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from numpy.typing import ArrayLike

from .errors import MetamodelError
from .methods.model_free import Trained, load_trained
from .planners.checks import torch_defaults, usable_device


@torch_defaults()
def load(path: str | os.PathLike, device: torch.device | str = "cpu") -> Trained:
    """The model of a finished run, or one that ships: `hopper_param`, `pendulum` or `cheetah_crippled`."""
    shipped = Path(str(files("metamodel.configs") / "pretrained")) / f"{path}.safetensors"
    is_name = isinstance(path, str) and path.isidentifier() and not Path(path, "config.toml").exists()
    return load_trained(shipped if is_name and shipped.exists() else _path("path", path), usable_device(device))


@torch_defaults()
def train(
    out: str | os.PathLike,
    *,
    data: str | os.PathLike | Sequence[Mapping[str, ArrayLike]] | Any = None,
    start: str | os.PathLike | None = None,
    workers: int = 0,
    ray_address: str | None = None,
    device: str = "cpu",
    allow_pickle: bool = False,
    quiet: bool = False,
    tensorboard: bool = False,
    **settings: Any,
) -> Trained:
    """`metamodel train` from Python. `data` is a path, a data frame, or for each task a mapping of arrays or a frame.

    `start` is a finished run to fine-tune, as `--from` is. `settings` are those of a config file, with a dict for a
    section: `env="point_goal", model={"updates": 500}`, or `columns={"obs": [...], "action": [...]}` for tables.
    """
    from .report.page import try_report
    from .run import pipeline
    from .run.sources import FROM_PYTHON, run_config

    arrays = None if isinstance(data, str | os.PathLike) else data
    source = {} if data is None else {"data": FROM_PYTHON if arrays is not None else str(_path("data", data))}
    source |= {} if start in (None, "") else {"start": str(_path("start", start))}
    folder = _path("out", out)
    resources = pipeline.Resources(workers, ray_address, device, quiet, tensorboard=tensorboard)
    pipeline.train(run_config(settings, source), folder, resources, arrays, allow_pickle)
    try_report(folder)
    return load(folder, device)


def _path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not (text := os.fsdecode(value)) or "\0" in text:
        raise MetamodelError(f"{name} must be a path, not {value!r}")
    return Path(text).expanduser()
