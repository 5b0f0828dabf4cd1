"""What a study's run reads of the user's, so that it is run again after an edit to that."""

import hashlib
import os
from pathlib import Path

from ..collect.dataset import LOGS_FILE
from ..envs.registry import named_modules
from ..meta_model import MODEL_FILE
from ..run.fingerprint import is_collected
from ..workers.users_code import code_digest


def inputs_digest(env: str, method: str, data: str, start: str) -> str:
    """Empty if all that it reads ships in the package."""
    digest, files = hashlib.sha256(), _data_files(data) + ([Path(start, MODEL_FILE)] if start else [])
    for path in filter(Path.is_file, files):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return code_digest(*named_modules(env, method)) + (digest.hexdigest()[:12] if files else "")


def _data_files(data: str) -> list[Path]:
    if is_collected(data):  # its other files are added as runs need them
        return [Path(data, LOGS_FILE)]
    if not os.path.isdir(data):
        return [Path(data)] if data else []
    walk = os.walk(data, followlinks=True)
    return sorted(Path(folder, name) for folder, _, names in walk for name in names if not name.startswith("."))
