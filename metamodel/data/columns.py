"""Match the names in `[columns]` to a table's headers."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial

from ..config import ColumnSettings
from ..errors import MetamodelError
from .stored import natural_order
from .tables import Table

# What the columns of each role are often called, for the section that is suggested.
USUAL_NAMES = {
    "action": r"(actions?|act|a|u|cmd|commands?|controls?|ctrl)(_.*|\d+|\*)?",
    "task": r"task(_id|_name)?",
    "episode": r"(episode|run|trial|trajectory)(_id|_index)?",
    "reward": r"rewards?",
    "terminated": r"terminated|terminals?",
    "time": r"t|time(_?stamp|_s)?",
}
LISTS = ("obs", "action", "exogenous")  # the other roles have one column each
LISTED = 40  # names, at most, in a message
ITEM = re.compile(r"\[\d+\]$")  # of a column of lists


class Headers:
    """A table's column names, indexed by each of the ways in which one may be asked for."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._words = {place: _words(name) for place, name in enumerate(names) if name}
        self._exact, self._loose, self._items = (defaultdict[str, list[int]](list) for _ in range(3))
        for place, words in self._words.items():
            self._exact[names[place]].append(place)
            self._loose[words.replace("_", "")].append(place)
            if ITEM.search(names[place]):
                self._items[ITEM.sub("", names[place])].append(place)

    def called(self, name: str) -> list[int]:
        """The places of that very name, or else of its other spellings. A number counts the columns from 1."""
        if name.isdecimal() and 0 < int(name) <= len(self.names) and not any(map(str.isdecimal, self.names)):
            return [int(name) - 1]
        return self._exact.get(name) or self._loose.get(_words(name).replace("_", ""), [])

    def matching(self, name: str) -> list[int]:
        """A name is tried as it stands before it is taken as a pattern, since `q[0]` could be either.

        A pattern's matches are sorted by name, so that the order of a table's columns does not matter.
        """
        if found := self.called(name) or self._items.get(name, []):
            return found
        pattern = _words(name)
        if not any(sign in pattern for sign in "*?["):
            return []
        found = [place for place, words in self._words.items() if fnmatchcase(words, pattern)]
        return sorted(found, key=lambda place: (natural_order(self._words[place]), self.names[place]))

    def has_any(self, names: Sequence[str]) -> bool:
        return any(map(self.matching, names))


def find_columns(source: str, headers: Sequence[str], columns: ColumnSettings) -> dict[str, list[int]]:
    """The places among `headers` of each role that `columns` names."""
    if not (columns.obs and columns.action):
        raise unnamed_columns(source, headers)
    index = Headers(headers)
    places: dict[str, dict[int, None]] = {}
    roles: dict[int, str] = {}
    spellings: dict[int, str] = {}
    for role, name in asked(columns):
        found = index.matching(name)
        if not found:
            need = " A model needs an action, which is what was set or commanded at each step." * (role == "action")
            raise MetamodelError(
                f"{source} has no column {name!r}, which columns.{role} names.{need} {_listed(headers)}"
            )
        for each in (name, *(headers[place] for place in found)):
            if len(twins := index.called(each)) > 1:
                raise MetamodelError(f"{source}: columns {twins[0] + 1} and {twins[1] + 1} are both called {each!r}")
        if len(found) > 1 and role not in LISTS:
            raise MetamodelError(f"{source}: columns.{role} is one column, but {name!r} matches {len(found)}")
        if index.called(name) and (other := spellings.setdefault(found[0], name)) != name and role != "reward":
            raise MetamodelError(f"{source}: {other!r} and {name!r} are one column, {headers[found[0]]!r}")
        for place in found:
            # A reward may well be one of the observed quantities, such as a speed.
            if roles.setdefault(place, role) != role and (roles[place], role) != ("obs", "reward"):
                raise MetamodelError(f"{source}: {headers[place]!r} is in columns.{roles[place]} and in columns.{role}")
        places.setdefault(role, {}).update(dict.fromkeys(found))
    return {role: list(found) for role, found in places.items()}


def spelled_out(tables: Sequence[Table], columns: ColumnSettings) -> ColumnSettings:
    """With the first table's own names in place of patterns. The others must have the same columns and units."""
    first = tables[0]
    places = find_columns(first.source, first.headers, columns)
    unused = {*first.headers} - {first.headers[place] for found in places.values() for place in found}
    units: dict[str, tuple[str, str]] = {}
    for table in tables:
        own = [place for found in find_columns(table.source, table.headers, columns).values() for place in found]
        for name, unit in ((table.headers[place], table.unit(place)) for place in own if table.unit(place)):
            if unit != (other := units.setdefault(_words(name), (unit, table.source)))[0]:
                raise MetamodelError(
                    f"{table.source}: {name!r} is in {unit}, but in {other[0]} in {other[1]}. Convert them to one unit"
                )
        if len(own) != (expected := sum(map(len, places.values()))):
            raise MetamodelError(f"[columns] matches {len(own)} columns of {table.source}, but {expected} of the first")
        if mistaken := [table.headers[place] for place in own if table.headers[place] in unused]:
            raise MetamodelError(f"{table.source}: [columns] matches {mistaken[0]!r}, but not in {first.source}")
    names = {role: tuple(first.headers[place] for place in found) for role, found in places.items()}
    single = {role: found[0] for role, found in names.items() if role not in LISTS}
    return ColumnSettings(names["obs"], names["action"], names.get("exogenous", ()), **single)


def unnamed_columns(source: str, headers: Sequence[str]) -> MetamodelError:
    return MetamodelError(
        f"{source} is a table, so say which of its columns are obs and which are action. At least one action is "
        f"needed: what was set or commanded at each step. {_listed(headers)}. "
        f"Start from this, in a file for --config:\n\n{_suggested_section(headers)}"
    )


def asked(columns: ColumnSettings) -> Iterator[tuple[str, str]]:
    """(role, name or pattern)"""
    for role, names in vars(columns).items():
        yield from ((role, name) for name in (names if role in LISTS else [names]) if name)


def _suggested_section(headers: Sequence[str]) -> str:
    left, lines = list(dict.fromkeys(ITEM.sub("", header) for header in headers if header)), []
    toml = partial(json.dumps, ensure_ascii=False)
    if len(left) > LISTED:
        left = list(dict.fromkeys(re.sub(r"\d+", "*", header) for header in left))[:LISTED]
    for role, usual in USUAL_NAMES.items():
        found = [header for header in left if re.fullmatch(usual, _words(header))][: None if role == "action" else 1]
        left = [header for header in left if header not in found]
        lines.append(f"{role} = {toml(found if role == 'action' else ''.join(found))}")
    lines[0] += '  # move the actions here from obs; patterns such as "motor_*" will do'
    lines[1] += "  # if empty, each file or folder is a task; the rest are optional too"
    lines.insert(1, "exogenous = []  # move here what is measured, but neither set nor predicted, such as the weather")
    return "\n".join(["[columns]", f"obs = {toml(left)}", *lines])


def _words(name: str) -> str:
    """`Yaw Rate` and `yawRate` become `yaw_rate`. NumPy's `savetxt` puts a # before the first name."""
    name = unicodedata.normalize("NFKC", name).lstrip("#").strip()
    return re.sub(r"[\s_]+|(?<=[a-z])(?=[A-Z][a-z])", "_", name).casefold()


def _listed(headers: Sequence[str]) -> str:
    names = [repr(header[:60]) for header in headers if header]
    more = f" and {len(names) - LISTED:,} more" if len(names) > LISTED else ""
    return f"Its columns are called {', '.join(names[:LISTED]) or 'nothing'}{more}"
