"""What a run depends on besides its settings, so that it never goes on after that has changed."""

import hashlib
import inspect
from importlib import import_module
from pathlib import Path
from typing import Any

from ..collect.dataset import LOGS_FILE, MANIFEST, Dataset
from ..config import Config
from ..data.logs import Logs
from ..envs.registry import named_modules
from ..meta_model import MetaModel
from ..workers.users_code import code_digest
from .folder import COLLECTED


def fingerprint(config: Config, logs: Logs | None, dataset: Dataset | None, start: MetaModel | None = None) -> str:
    """Stands for what can change under the same config: the user's logs, their code, and the model gone on from."""
    parts: list[Any] = [column.contiguous().numpy().data for column in logs.tensors().values()] if logs else []
    if dataset and named_modules(config.env) and not config.data:
        parts.append(dataset.key.encode())
    if named_modules(config.method):
        parts.append(inspect.getsource(import_module(config.method.partition(":")[0])).encode())
    if start:
        parts += [weights.numpy().tobytes() for weights in start.world.parameters()]
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    collected = collected_fingerprint(Path(config.data)) if is_collected(config.data) else ""
    without_helpers, stored = digest.hexdigest()[:16] if parts else "", config.data_fingerprint
    if stored and stored.rpartition(" ")[2] == without_helpers:  # all that an earlier release recorded
        return collected + without_helpers
    return collected + without_helpers + code_digest(*named_modules(config.env, config.method))


def collected_fingerprint(data: Path) -> str:
    with (data / LOGS_FILE).open("rb") as file:
        return COLLECTED + hashlib.file_digest(file, "sha256").hexdigest()[:16] + " "


def is_collected(data: str) -> bool:
    """A user's own folder may well hold a `dataset.json` too."""
    return bool(data) and all((Path(data) / name).is_file() for name in (MANIFEST, LOGS_FILE))
