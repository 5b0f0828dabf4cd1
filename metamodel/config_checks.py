"""Check one setting against its annotation with pydantic, and word the fault for someone who writes TOML."""

from functools import cache
from math import inf
from numbers import Real
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from .errors import MetamodelError

EXPECTED = {
    "int_type": "must be a whole number",
    "float_type": "must be a number",
    "finite_number": "must be a number",
    "bool_type": "must be true or false",
    "string_type": "must be text in quotes",
    "tuple_type": "must be a list of one or more values",
    "too_short": "must be a list of one or more values",
    "dict_type": "is a section of `parameter = [[low, high], ...]` lines",
}


def checked(name: str, hint: Any, value: Any) -> Any:
    """`value` as the type `hint`, in which a pair `(low, high)` is a closed range."""
    if get_origin(hint) is Union:  # a number, or a word in its place
        hint = get_args(hint)[isinstance(value, str)]
    try:
        return _adapter(hint).validate_python(_plain(value))
    except ValidationError as error:
        fault = max(error.errors(), key=lambda each: len(each["loc"]))  # of alternatives, the one that got furthest
        keys = [key for key in fault["loc"] if isinstance(key, str) and "[" not in key]  # the rest name types
        shown = list(fault["input"]) if isinstance(fault["input"], tuple) else fault["input"]
        raise MetamodelError(f"{'.'.join([name, *keys])} {_expected(fault, hint)}, not {shown!r}") from None


@cache
def _adapter(hint: Any) -> TypeAdapter:
    if get_origin(hint) is Annotated and isinstance(ends := get_args(hint)[1], tuple):
        hint = Annotated[get_args(hint)[0], Field(ge=ends[0], le=ends[1] if ends[1] < inf else None)]
    return TypeAdapter(hint, config=ConfigDict(strict=True, allow_inf_nan=False))


def _plain(value: Any) -> Any:
    """Numbers count by their value, so that `updates = 1e4` and NumPy's scalars do."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if isinstance(value, Real) and not isinstance(value, bool):
        return int(value) if value not in (inf, -inf) and value % 1 == 0 else float(value)  # type: ignore
    return value


def _expected(fault: Any, hint: Any) -> str:
    if fault["type"] in ("greater_than_equal", "less_than_equal"):
        low, high = get_args(hint)[1]
        return "must be " + (f"from {low:g} to {high:g}" if high < inf else "above 0" if low % 1 else f"{low} or more")
    if fault["type"] == "literal_error":
        words = fault["ctx"]["expected"].replace("'", "").replace(" or ", ", ")
        return f"must be one of {words}" if "," in words else f"must be {words}"
    if fault["type"] == "value_error":
        return f"must be {fault['ctx']['error']}"
    return EXPECTED.get(fault["type"], fault["msg"].replace("Input should", "must"))
