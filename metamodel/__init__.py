"""Model-based offline meta-reinforcement learning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import MetamodelError
from .migrations import RELEASE

if TYPE_CHECKING:
    from .api import load, load_agent, train
    from .model.task import OutOfDepthWarning
    from .planners.limits import LimitWarning

__all__ = ["LimitWarning", "MetamodelError", "OutOfDepthWarning", "load", "load_agent", "train"]

__version__ = RELEASE

_HOMES = {
    "load": ".api",
    "load_agent": ".api",
    "train": ".api",
    "OutOfDepthWarning": ".model.task",
    "LimitWarning": ".planners.limits",
}


# Python names a subpackage here when it is first imported. Done now and undone, `train` stays the function.
import_module(".train", __name__)
del globals()["train"]


def __getattr__(name: str) -> Any:
    # On first use, because these import torch and `--help` must not wait for it.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
