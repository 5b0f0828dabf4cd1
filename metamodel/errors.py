"""The one error that users are meant to see."""

from collections.abc import Iterator
from contextlib import contextmanager

from .planners.settings import MetamodelError

__all__ = ["MetamodelError", "within_memory"]


@contextmanager
def within_memory(job: str, remedy: str) -> Iterator[None]:
    """Words an allocator's failure. What can be foreseen is refused earlier, but no estimate is exact."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(x in str(error) for x in ("allocate memory", "out of memory")):
            raise
        raise MetamodelError(f"{job} needs more memory than there is. {remedy}") from error
