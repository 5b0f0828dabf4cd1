"""The version that every stored file carries."""

from pathlib import Path

from .errors import MetamodelError

FORMAT_VERSION = 2


def check_version(path: Path, version: object) -> None:
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise MetamodelError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}: upgrade metamodel"
        )
