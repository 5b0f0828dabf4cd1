"""Find a method's objective and backbone by its name."""

from importlib import import_module

from ..config import BACKBONES, Config
from ..errors import MetamodelError
from .backbone import Backbone, ZPolicy
from .corro import Corro
from .csro import Csro
from .focal import Focal
from .macaw import Macaw
from .objective import Objective
from .supervised import Supervised
from .transformer import Transformer
from .unicorn_ss import UnicornSS
from .unicorn_sup import UnicornSup

OBJECTIVES: dict[str, type[Objective]] = {
    "unicorn-ss": UnicornSS,
    "unicorn-sup": UnicornSup,
    "focal": Focal,
    "corro": Corro,
    "csro": Csro,
    "supervised": Supervised,
}
WITHOUT_ENCODER = ("prompt-dt", "macaw", "pooled")


def find_objective(method: str) -> type[Objective] | None:
    """A shipped method's objective, or `module:Class`."""
    if method in WITHOUT_ENCODER:
        return None
    if method in OBJECTIVES or method in BACKBONES:
        return OBJECTIVES[method.removesuffix("-dt")]
    module, _, attribute = method.partition(":")
    if not (module and attribute) or module.startswith("."):
        names = ", ".join([*OBJECTIVES, *BACKBONES, "pooled"])
        raise MetamodelError(f"unknown method {method!r}; choose from {names} or module:Class")
    try:
        objective = getattr(import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise MetamodelError(f"cannot import {method}: {error}") from error
    if not (isinstance(objective, type) and issubclass(objective, Objective)):
        raise MetamodelError(f"{method} is not a subclass of metamodel.methods.Objective")
    if objective.has_loss and objective.loss is Objective.loss:
        raise MetamodelError(f"{method} must define loss(self, contexts)")
    return objective


def find_backbone(config: Config) -> type[Backbone]:
    kinds: dict[str, type[Backbone]] = {"transformer": Transformer, "macaw": Macaw}
    return kinds.get(BACKBONES.get(config.method, ""), ZPolicy)
