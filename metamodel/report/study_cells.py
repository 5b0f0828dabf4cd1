"""A study's cells, grouped so that only the seed differs within a group."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ..storage import read_json

STUDY_FILE = "study.json"


@dataclass
class Group:
    env: str
    split: str
    variant: str
    cells: list[dict[str, Any]] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)
    """Of the cells that finished."""
    missing: list[dict[str, Any]] = field(default_factory=list)

    @property
    def family(self) -> str:
        return self.env if self.split == "ood" else f"{self.env} ({self.split})"

    @property
    def conditions(self) -> list[str]:
        return [row["condition"] for result in self.results[:1] for row in result["rows"] if row["default"]]

    @property
    def episodes(self) -> list[str]:
        """The conditions of its learning curve, in order."""
        return [name for name in self.conditions if name.startswith("few_shot")]

    def rows(self, condition: str, planner: str | None = None) -> list[dict[str, Any]]:
        """One a finished seed: the named planner's, or that of each seed's default."""
        rows = (row for result in self.results for row in result["rows"] if row["condition"] == condition)
        return [row for row in rows if (row["planner"] == planner if planner else row["default"])]

    def task_returns(self, condition: str) -> np.ndarray:
        """[seeds, tasks] in the tasks that every seed played, which may be only the first few of their set."""
        return np.array([*zip(*(row["task_returns"] for row in self.rows(condition)), strict=False)]).T

    def same_tasks(self, other: "Group") -> np.ndarray:
        """[seeds, the other's seeds] whether two runs were tested on the same tasks."""
        keys = "axis", "oracles"
        return np.array([[all(a[key] == b[key] for key in keys) for b in other.results] for a in self.results], bool)


def read_study_file(folder: Path) -> dict[str, Any]:
    return read_json(folder / STUDY_FILE, "a study")


def read_groups(folder: Path) -> list[Group]:
    """Family by family, each in the order of the study's file."""
    study, groups = read_study_file(folder), dict[tuple[str, str, str], Group]()
    for cell in study["cells"]:
        key = cell["env"], cell["split"], cell["variant"]
        group = groups.setdefault(key, Group(*key))
        group.cells.append(cell)
        if cell["run"] in study["results"]:
            group.results.append(study["results"][cell["run"]])
        else:
            group.missing.append(cell)
    return [group for some in by_family(list(groups.values())).values() for group in some]


def by_family(groups: list[Group]) -> dict[str, list[Group]]:
    families: dict[str, list[Group]] = {}
    for group in groups:
        families.setdefault(group.family, []).append(group)
    return families
