"""`study.json`: every cell with its result in brief, or its error. The report needs no other file."""

from pathlib import Path
from typing import Any

import numpy as np

from ..errors import MetamodelError
from ..eval.results import Results
from ..report.study_cells import STUDY_FILE, read_study_file
from ..report.tables import CONTROLS
from ..report.task_axis import task_axis
from ..run.pipeline import RESULTS_FILE
from ..storage import read_json, write_json
from .grid import Study
from .source import source_version

ROW_KEYS = (
    "condition",
    "planner",
    "default",
    "return",
    "promised_return",
    "oracle_return",
    "random_return",
    "normalised_score",
)
CELL_KEYS = ("env", "split", "method", "model_free", "quality", "preset", "seed")


class Record:
    def __init__(self, study: Study, folder: Path) -> None:
        self.study, self.folder, self.errors = study, folder, dict[str, str]()
        self.commit = source_version()
        is_study = (folder / STUDY_FILE).exists()
        if not is_study and folder.exists() and any(not path.name.startswith(".") for path in folder.iterdir()):
            raise MetamodelError(f"{folder} already holds something else; choose another --out")
        self.results: dict[str, Results] = read_study_file(folder)["results"] if is_study else {}
        for cell in study.cells:
            self.take(cell.name, self.results.get(cell.name, {}).get("commit", ""))

    def run_folder(self, name: str) -> Path:
        return self.folder / "runs" / name

    def take(self, name: str, commit: str) -> None:
        """Note the run's results, if it has finished, and the commit that made them, if that is known."""
        if (path := self.run_folder(name) / RESULTS_FILE).exists():
            self.results[name] = _in_brief(read_json(path)) | {"commit": commit}

    def save(self) -> None:
        cells = [
            {"run": cell.name, "variant": cell.variant, "error": self.errors.get(cell.name)}
            | {key: getattr(cell.config, key) for key in CELL_KEYS}
            | {"asked": cell.asked}
            for cell in self.study.cells
        ]
        write_json(self.folder / STUDY_FILE, {"title": self.study.title, "cells": cells, "results": self.results})


def _in_brief(results: Results) -> Results:
    rows = [
        {
            key: row[key]
            for key in (*ROW_KEYS, "real_steps", *(*CONTROLS, "task_returns") * row["default"])
            if key in row
        }
        for row in results["rows"]
    ]
    model, found = results["model"].get("iid", {}), results["representation"] or {}
    brief = {
        "rows": rows,
        "oracles": {row["tasks"]: row["task_oracle_returns"] for row in reversed(results["rows"])},
        "axis": task_axis(results)._asdict(),
        "measures": {key: model.get(key) for key in ("error", "median_error", "wrong_context_error", "coverage_90")}
        | {"warning_auroc": results["warning_auroc"], "behaviour_shift": found.get("behaviour_shift")}
        | {"probe_r2": found.get("probe_r2", {}).get("behavior_ood")},
        "seconds": results["seconds"],
        "release": results["release"],
    }
    return _rounded(brief)


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(each) for key, each in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [_rounded(each) for each in value]
    return float(f"{value:.5g}") if isinstance(value, float) else value
