"""A run as one HTML page that needs no other file and no network."""

import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ..config import Config
from ..config_files import overlay, read_table
from ..errors import MetamodelError
from ..progress import Progress
from ..storage import read_json, read_metrics, sole_writer, write_text
from .curves import Metrics, learning_figure
from .drawing import Results, data_uri
from .extrapolation import extrapolation_figure, task_axis
from .model_plots import (
    behaviour_figure,
    context_figure,
    multi_step_figure,
    rollout_figure,
    task_space_figure,
    warning_figure,
)
from .prediction_plots import errors_figure, paths_figure
from .prediction_tables import column_sheet, horizon_sheet, title
from .return_plots import few_shot_figure, returns_figure, shown_rows
from .tables import controls_sheet, model_sheet, number, ranges_text, representation_sheet, returns_sheet, unsolved_note

REPORT_FILE = "report.html"


def write_report(folder: Path) -> Path:
    results, metrics = read_json(folder / "results.json"), read_metrics(folder / "metrics.jsonl")
    config = folder / "config.toml"
    settings = overlay(Config(), read_table(config) if config.exists() else {})
    return write_page(
        folder,
        "run",
        name=results["env"] or folder.resolve().name,
        results=results,
        headline=shown_rows(results) if results["rows"] else {},
        axis=task_axis(results) if results["rows"] else None,
        returns=returns_sheet(results),
        controls=controls_sheet(results),
        model=model_sheet(results),
        representation=representation_sheet(results),
        predictions=[
            (title(name), scores, column_sheet(name, scores), horizon_sheet(name, scores))
            for name, scores in results["predictions"].items()
        ],
        images=_images(results, metrics),
        facts=_facts(results, metrics, settings),
        config=config.read_text(encoding="utf-8") if config.exists() else "",
        number=number,
        unsolved=unsolved_note(results["rows"]),
    )


def report_on(folder: Path, write: Callable[[Path], Path] = write_report) -> Path:
    """Writes the page of a finished run or study. Any failure is one line that says the results are safe."""
    with sole_writer(folder):
        try:
            return write(folder)
        except Exception as error:
            Progress(folder / "log.txt").say(traceback.format_exc(), on_screen=False)
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            raise MetamodelError(
                f"the results in {folder} are stored, but their report could not be written ({cause}); "
                "log.txt there has the traceback"
            ) from error


def write_page(folder: Path, template: str, **values: Any) -> Path:
    loader = PackageLoader("metamodel.report", "templates")
    jinja = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    write_text(folder / REPORT_FILE, jinja.get_template(f"{template}.html.jinja").render(values))
    return folder / REPORT_FILE


def _images(results: Results, metrics: Metrics) -> dict[str, str]:
    figures = {
        "extrapolation": extrapolation_figure(results),
        "returns": returns_figure(results),
        "few_shot": few_shot_figure(results),
        "rollouts": rollout_figure(results),
        "context": context_figure(results),
        "multi_step": multi_step_figure(results),
        "warning": warning_figure(results),
        "task_space": task_space_figure(results),
        "behaviour": behaviour_figure(results),
        "learning": learning_figure(metrics),
    }
    for place, scores in enumerate(results["predictions"].values(), start=1):
        figures |= {f"paths_{place}": paths_figure(scores), f"errors_{place}": errors_figure(scores)}
    return {name: data_uri(figure) for name, figure in figures.items() if figure}


def _facts(results: Results, metrics: Metrics, settings: Config) -> Mapping[str, str]:
    ranges, structure = results["ranges"], results["structure"]
    validation = ", ".join(
        f"{key.removesuffix('_return')} {number(value, '.1f')}"
        for entry in metrics
        if entry["stage"] == "validation"
        for key, value in entry.items()
        if key.endswith("_return")
    )
    reward = structure["reward"] if structure and results["has_rewards"] else "none was logged"
    facts = {
        "Data": settings.data,
        "Fine-tuned from": settings.start,
        "Training range": ranges_text(ranges.get("train", {})),
        **{f"Range of task_{name}": ranges_text(box) for name, box in ranges.items() if name != "train"},
        "Training tasks": str(len(results["tasks"]["train"]["coordinates"])) if structure else "",
        "Data quality": results["quality"] if results["quality"] != "all" else "",
        "Model structure": structure and f"dynamics: {structure['dynamics']}; reward: {reward}",
        "Default planner": results["default_planner"] + (validation and f" (validation returns: {validation})"),
        "Made by": f"metamodel {results['release']}",
        "Time": ", ".join(f"{stage} {seconds:.0f} s" for stage, seconds in results["seconds"].items()),
    }
    return {name: text for name, text in facts.items() if text}
