"""Versioned, pickle-free files, written atomically."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zlib import crc32

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from .errors import MetamodelError
from .migrations import FORMAT_VERSION, checked_version, migrated

Tensors = dict[str, Tensor]


def checked_path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not (text := os.fsdecode(value)) or "\0" in text:
        raise MetamodelError(f"{name} must be a path, not {value!r}")
    return Path(text).expanduser()


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Makes `folder` and keeps other writers out of it. The system drops the lock if this process is killed."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock", timeout=0).acquire()
    except Timeout as error:
        raise MetamodelError(f"another process is writing to {folder}; wait for it, or choose another --out") from error
    except OSError as error:
        raise MetamodelError(f"cannot write to {folder}: {error.strerror}") from error
    with lock:
        yield


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` only once it is whole."""
    partial = path.with_name(f".partial-{path.name}")
    yield partial
    with partial.open("rb+") as file:
        os.fsync(file.fileno())
    partial.replace(path)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1) + "\n")


def read_json(path: Path, kind: str = "results") -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise MetamodelError(f"cannot read {path}: {error}") from error
    if not (isinstance(content, dict) and "format_version" in content):
        raise MetamodelError(f"{path} is not a metamodel file: it has no format_version")
    return migrated(path, kind, content.pop("format_version"), content)


def write_metrics(path: Path, entries: Iterable[Mapping[str, Any]]) -> None:
    write_text(path, "".join(json.dumps({"format_version": FORMAT_VERSION, **entry}) + "\n" for entry in entries))


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """Empty if there is no such file, as in a folder written by `evaluate --out`."""
    try:
        entries = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()] if path.exists() else []
        versions = [entry.pop("format_version") for entry in entries]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise MetamodelError(f"cannot read {path}: {error}. Delete it to go on without its curves") from error
    return [migrated(path, "metrics", *pair) for pair in zip(versions, entries, strict=True)]


def write_tensors(
    path: Path, kind: str, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any] | None = None
) -> None:
    stored = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    header = {"format_version": FORMAT_VERSION, "kind": kind, "checksum": _checksum(stored), "facts": metadata or {}}
    try:
        with replacing(path) as partial:
            partial.touch()
            usual_mode = partial.stat().st_mode
            save_file(stored, partial, {"metamodel": json.dumps(header)})
            partial.chmod(usual_mode)  # safetensors leaves a file that only its owner can read
    except (SafetensorError, OSError) as error:  # such as a full disk
        raise MetamodelError(f"cannot write {path}: {error}") from error


def read_tensors(path: Path, kind: str, remedy: str = "") -> tuple[Tensors, dict[str, Any]]:
    """`remedy` ends the message about a damaged file."""
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["metamodel"])
            version = checked_version(path, header["format_version"])
            held, checksum, metadata = header["kind"], header["checksum"], header["facts"]
            # Copies, since safetensors maps the file, which may be written to later.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 - not a dict
    except (OSError, SafetensorError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise MetamodelError(f"{path} is damaged or not a metamodel file ({error}). {remedy}".rstrip()) from error
    if held != kind:
        raise MetamodelError(f"{path} holds {held}, not {kind}")
    if checksum != _checksum(tensors):
        raise MetamodelError(f"{path} is damaged: its contents do not match their checksum. {remedy}".rstrip())
    content = migrated(path, kind, version, {"tensors": tensors, "facts": metadata})
    return content["tensors"], content["facts"]


@contextmanager
def blaming_contents(path: Path) -> Iterator[None]:
    """Around code that builds an object from a file whose facts, which no checksum covers, may be damaged."""
    try:
        yield
    except (KeyError, IndexError, TypeError, AttributeError, ValueError, RuntimeError) as error:
        raise MetamodelError(f"{path} is damaged: {' '.join(repr(error).split())}") from error


def _checksum(tensors: Tensors) -> int:
    total = 0
    for name in sorted(tensors):
        total = crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, total)
    return total


def nested(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def section(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    """The inverse of `nested`."""
    return {name[len(prefix) + 1 :]: tensor for name, tensor in tensors.items() if name.startswith(prefix + ".")}
