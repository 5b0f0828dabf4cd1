"""Match the names in `[columns]` to a table's headers."""

import json
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import asdict
from fnmatch import fnmatchcase

from ..config import ColumnSettings
from ..errors import MetamodelError
from .stored import natural_order

# What the columns of each role are often called, for the section that is suggested.
USUAL_NAMES = {
    "action": r"(actions?|act|a|u|cmd|commands?|controls?|ctrl)(_.*|\d+)?",
    "task": r"task(_id|_name)?",
    "episode": r"(episode|run|trial|trajectory)(_id|_index)?",
    "reward": r"rewards?",
    "terminated": r"terminated|terminals?",
    "time": r"t|time(_?stamp|_s)?",
}


def find_columns(source: str, headers: Sequence[str], columns: ColumnSettings) -> dict[str, list[int]]:
    """The places among `headers` of each role that `columns` names."""
    if not (columns.obs and columns.action):
        raise unnamed_columns(source, headers)
    places: dict[str, list[int]] = {}
    for role, names in asdict(columns).items():
        for name in [names] * bool(names) if isinstance(names, str) else names:
            found = _matches(source, headers, name)
            if not found:
                raise MetamodelError(f"{source} has no column {name!r}, which columns.{role} names. {_listed(headers)}")
            if len(found) > 1 and isinstance(names, str):
                raise MetamodelError(f"{source}: columns.{role} is one column, but {name!r} matches {len(found)}")
            places[role] = list(dict.fromkeys(places.get(role, []) + found))
    roles: dict[int, str] = {}
    for role, found in places.items():
        for place in found:
            # A reward may well be one of the observed quantities, such as a speed.
            if roles.setdefault(place, role) != role and (roles[place], role) != ("obs", "reward"):
                raise MetamodelError(f"{source}: {headers[place]!r} is in columns.{roles[place]} and in columns.{role}")
    return places


def spelled_out(headers: Sequence[str], places: dict[str, list[int]]) -> ColumnSettings:
    """With the table's own names in place of patterns."""
    names = {role: tuple(headers[place] for place in found) for role, found in places.items()}
    single = {role: found[0] for role, found in names.items() if role not in ("obs", "action", "exogenous")}
    return ColumnSettings(names["obs"], names["action"], names.get("exogenous", ()), **single)


def has_column(headers: Sequence[str], name: str) -> bool:
    return _letters(name) in map(_letters, headers)


def unnamed_columns(source: str, headers: Sequence[str]) -> MetamodelError:
    return MetamodelError(
        f"{source} is a table, so say which of its columns are obs and which are action. {_listed(headers)}. "
        f"Start from this, in a file for --config:\n\n{_suggested_section(headers)}"
    )


def _suggested_section(headers: Sequence[str]) -> str:
    left, lines = [header for header in headers if header], []
    for role, usual in USUAL_NAMES.items():
        found = [header for header in left if re.fullmatch(usual, _words(header))][: None if role == "action" else 1]
        left = [header for header in left if header not in found]
        lines.append(f"{role} = {_toml(found if role == 'action' else ''.join(found))}")
    lines[0] += '  # move the actions here from obs; patterns such as "motor_*" will do'
    lines[1] += "  # if empty, each file is a task; the rest are optional too"
    lines.insert(1, "exogenous = []  # move here what is measured, but neither set nor predicted, such as the weather")
    return "\n".join(["[columns]", f"obs = {_toml(left)}", *lines])


def _matches(source: str, headers: Sequence[str], name: str) -> list[int]:
    """A name is tried as it stands before it is taken as a pattern, since `q[0]` could be either.

    A pattern's matches are sorted by name, so that the order of a table's columns does not matter.
    """
    named = {place: header for place, header in enumerate(headers) if header}
    for spelling in (str, _letters):
        found = [place for place, header in named.items() if spelling(header) == spelling(name)]
        if len(found) > 1:
            raise MetamodelError(f"{source}: columns {found[0] + 1} and {found[1] + 1} are both called {name!r}")
        if found:
            return found
    found = [place for place, header in named.items() if fnmatchcase(_words(header), _words(name))]
    return [_matches(source, headers, each)[0] for each in sorted((named[place] for place in found), key=_order)]


def _order(header: str) -> tuple:
    return natural_order(_words(header))


def _words(name: str) -> str:
    """`Yaw Rate` and `yawRate` become `yaw_rate`. NumPy's `savetxt` puts a # before the first name."""
    name = unicodedata.normalize("NFKC", name).lstrip("#").strip()
    return re.sub(r"[\s_]+|(?<=[a-z])(?=[A-Z][a-z])", "_", name).casefold()


def _letters(name: str) -> str:
    return _words(name).replace("_", "")


def _listed(headers: Sequence[str]) -> str:
    found = ", ".join(repr(header[:60]) for header in headers if header)
    return f"Its first row, which must hold the column names, has {found or 'none'}"


def _toml(value: str | list[str]) -> str:
    return json.dumps(value, ensure_ascii=False)
