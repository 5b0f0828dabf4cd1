"""Model-based offline meta-reinforcement learning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import MetamodelError
from .migrations import RELEASE

if TYPE_CHECKING:
    from .api import load, train
    from .meta_model import OutOfDepthWarning

__all__ = ["MetamodelError", "OutOfDepthWarning", "load", "train"]

__version__ = RELEASE

_HOMES = {"load": ".api", "train": ".api", "OutOfDepthWarning": ".meta_model"}


# Python names a subpackage here when it is first imported. Done now and undone, `train` stays the function.
import_module(".train", __name__)
del globals()["train"]


def __getattr__(name: str) -> Any:
    # On first use, because these import torch and `--help` must not wait for it.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
