"""Versioned, pickle-free files, written atomically."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from zlib import crc32

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from .errors import MetamodelError
from .migrations import FORMAT_VERSION, checked_version, migrated, old_checksum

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
    """Yields an empty file to write to, which takes the place of `path` only once it is whole.

    As when a file is written in place, it keeps its permissions and a link leads to the new contents.
    """
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".partial-{path.name}")  # one name, so that what a kill leaves goes with the next write
    if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
        raise MetamodelError(f"cannot write {path}: it is {'read-only' if target.is_file() else 'not a file'}")
    partial.unlink(missing_ok=True)
    try:
        partial.touch(0o600 if target.exists() else 0o666)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            with suppress(AttributeError, PermissionError):  # Windows has no owners, and few may give a file away
                os.chown(partial, -1, target.stat().st_gid)
                os.chown(partial, target.stat().st_uid, -1)
            shutil.copymode(target, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    """On Linux the file has no name until it is whole, so a kill leaves nothing of it."""
    try:
        with replacing(path) as partial:
            try:
                unnamed = os.open(partial.parent, os.O_TMPFILE | os.O_WRONLY, partial.stat().st_mode)
                partial.unlink()
                with open(unnamed, "wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(unnamed)
                    os.link(f"/proc/self/fd/{unnamed}", partial, src_dir_fd=unnamed)
            except (AttributeError, OSError):  # another system, or a file system without such files
                partial.write_bytes(content)
    except OSError as error:  # such as a full disk
        raise MetamodelError(f"cannot write {path}: {error.strerror or error}") from error


def check_replaceable(path: Path, kind: str, suffix: str = ".safetensors") -> None:
    """Only a file of the same kind is written over. One that does not say its kind must have that kind's `suffix`."""
    if not os.path.isfile(path) or not path.stat().st_size:
        return
    try:
        with safe_open(path, "pt") as file:
            held = json.loads((file.metadata() or {}).get("metamodel", "{}")).get("kind", "other tensors")
    except (OSError, SafetensorError, ValueError):
        held = kind if path.resolve().suffix.lower() == suffix else "something else"
    if held != kind:
        raise MetamodelError(f"{path} holds {held}, and will not be replaced by {kind}. Choose another name")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode("utf-8"))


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
    check_replaceable(path, kind)
    stored = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    header = json.loads(json.dumps({"format_version": FORMAT_VERSION, "kind": kind, "facts": metadata or {}}))
    write_bytes(path, save(stored, {"metamodel": json.dumps(header | {"crc32": _checksum(header, stored)})}))


def read_tensors(path: Path, kind: str, remedy: str = "") -> tuple[Tensors, dict[str, Any]]:
    """`remedy` ends the message about a damaged file."""
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["metamodel"])
            version = checked_version(path, header["format_version"])
            held, metadata = header["kind"], header["facts"]
            # Copies, since safetensors maps the file, which may be written to later.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 - not a dict
    except (OSError, SafetensorError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise MetamodelError(f"{path} is damaged or not a metamodel file ({error}). {remedy}".rstrip()) from error
    if header.pop("crc32", None) != _checksum(header, tensors) and old_checksum(header) != _crc32(tensors):
        raise MetamodelError(f"{path} is damaged: its contents do not match their checksum. {remedy}".rstrip())
    if held != kind:
        raise MetamodelError(f"{path} holds {held}, not {kind}")
    content = migrated(path, kind, version, {"tensors": tensors, "facts": metadata})
    return content["tensors"], content["facts"]


@contextmanager
def blaming_contents(path: Path) -> Iterator[None]:
    """Around code that builds an object from a file whose facts may not be what it needs."""
    try:
        yield
    except (KeyError, IndexError, TypeError, AttributeError, ValueError, RuntimeError) as error:
        raise MetamodelError(f"{path} is damaged: {' '.join(repr(error).split())}") from error


def _checksum(header: Mapping[str, Any], tensors: Tensors) -> int:
    """Of all that a file holds: its header, and each tensor's name, type, shape and values."""
    layout = [(name, str(tensors[name].dtype), tensors[name].shape) for name in sorted(tensors)]
    return _crc32(tensors, crc32(json.dumps([header, layout]).encode()))


def _crc32(tensors: Tensors, total: int = 0) -> int:
    for name in sorted(tensors):
        total = crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, total)
    return total


def nested(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def section(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    """The inverse of `nested`."""
    return {name[len(prefix) + 1 :]: tensor for name, tensor in tensors.items() if name.startswith(prefix + ".")}
