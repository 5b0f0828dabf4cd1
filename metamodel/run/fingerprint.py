"""What a run depends on besides its settings, so that it never goes on after that has changed."""

import hashlib
import inspect
from importlib import import_module
from pathlib import Path
from typing import Any

from ..collect.dataset import LOGS_FILE, MANIFEST, Dataset
from ..config import Config
from ..data.logs import Logs
from ..envs.registry import GYM_PREFIX
from ..meta_model import MetaModel
from .folder import COLLECTED


def fingerprint(config: Config, logs: Logs | None, dataset: Dataset | None, start: MetaModel | None = None) -> str:
    """Stands for what can change under the same config: the user's logs, their code, and the model gone on from."""
    parts: list[Any] = [column.contiguous().numpy().data for column in logs.tensors().values()] if logs else []
    if dataset and users_package(config.env) and not config.data:
        parts.append(dataset.key.encode())
    if users_package(config.method):
        parts.append(inspect.getsource(import_module(config.method.partition(":")[0])).encode())
    if start:
        parts += [weights.numpy().tobytes() for weights in start.world.parameters()]
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    collected = collected_fingerprint(Path(config.data)) if is_collected(config.data) else ""
    return collected + (digest.hexdigest()[:16] if parts else "")


def collected_fingerprint(data: Path) -> str:
    with (data / LOGS_FILE).open("rb") as file:
        return COLLECTED + hashlib.file_digest(file, "sha256").hexdigest()[:16] + " "


def users_package(env: str) -> str:
    """The top-level module that `module:Class` or `gym/module:ID` names, if any."""
    return env.removeprefix(GYM_PREFIX).partition(":")[0].partition(".")[0] if ":" in env else ""


def is_collected(data: str) -> bool:
    """A user's own folder may well hold a `dataset.json` too."""
    return bool(data) and all((Path(data) / name).is_file() for name in (MANIFEST, LOGS_FILE))
