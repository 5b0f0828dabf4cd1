"""The one error that users are meant to see."""

from .planners.settings import MetamodelError

__all__ = ["MetamodelError"]
