"""What a run depends on besides its settings, so that it never goes on after that has changed.

A stored fingerprint is matched as a pattern, in which `*` stands for a part that is not known.
"""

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

COLLECTED = "collected-"  # starts the fingerprint of a folder that `collect` wrote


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
    collected = collected_fingerprint(Path(config.data)) + " " if is_collected(config.data) else ""
    return (
        collected + (digest.hexdigest()[:16] if parts else "") + code_digest(*named_modules(config.env, config.method))
    )


def collected_fingerprint(data: Path) -> str:
    with (data / LOGS_FILE).open("rb") as file:
        return COLLECTED + hashlib.file_digest(file, "sha256").hexdigest()[:16]


def is_collected(data: str) -> bool:
    """A user's own folder may well hold a `dataset.json` too."""
    return bool(data) and all((Path(data) / name).is_file() for name in (MANIFEST, LOGS_FILE))
