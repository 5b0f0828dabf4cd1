"""Checks on what callers pass in, and a shield against their torch settings."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .settings import MetamodelError


def real_numbers(name: str, values: Any) -> np.ndarray:
    """From an array, a tensor, a number or lists of those. It may share memory with `values`."""
    if isinstance(values, list | tuple) and any(isinstance(row, Tensor) for row in values):
        values = [real_numbers(name, row) for row in values]
    if isinstance(values, Tensor):
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise MetamodelError(f"{name} has rows of different widths") from error
    if array.dtype.kind not in "biuf":
        kind = "text" if array.dtype.kind in "SU" else f"{array.dtype.name} values"
        raise MetamodelError(f"{name} must be an array of real numbers, not of {kind}")
    return array


def finite_copy(name: str, values: Any) -> Tensor:
    """As float32, on the CPU."""
    with np.errstate(over="ignore"):
        array = np.array(real_numbers(name, values), np.float32, order="C")
    if not np.isfinite(array).all():
        raise MetamodelError(f"{name} must be finite in float32, and holds {array[~np.isfinite(array)][0]}")
    return torch.from_numpy(array)


def whole_number(name: str, value: Any, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) < 2**63:
        raise MetamodelError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def true_or_false(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise MetamodelError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def usable_device(name: Any) -> torch.device:
    try:
        if torch.device(name).type not in ("cpu", "cuda"):
            raise RuntimeError("only cpu and cuda are supported; parts of the model need float64")
        return torch.zeros(1, device=name).add(1).cpu().new_zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError, TypeError, ValueError) as error:
        raise MetamodelError(f"cannot use the device {name!r}: {str(error).splitlines()[0]}") from error


@contextmanager
def full_precision() -> Iterator[None]:
    """Switches autocast off on every device: it would round states, too."""
    kinds = [*filter(torch.is_autocast_enabled, ("cpu", "cuda"))]
    for kind in kinds:
        torch.set_autocast_enabled(kind, False)
    try:
        yield
    finally:
        for kind in kinds:
            torch.set_autocast_enabled(kind, True)


@contextmanager
def torch_defaults(inference: bool = False) -> Iterator[None]:
    """Undoes the caller's autocast, default type, default device and gradient mode for a while."""
    with ExitStack() as undo:
        if (dtype := torch.get_default_dtype()) != torch.float32:
            torch.set_default_dtype(torch.float32)
            undo.callback(torch.set_default_dtype, dtype)
        if torch.get_default_device().type != "cpu":
            undo.enter_context(torch.device("cpu"))
        with full_precision(), torch.inference_mode(inference):
            yield
