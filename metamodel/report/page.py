"""A run or a sweep as one HTML page that needs no other file and no network."""

import traceback
from collections.abc import Callable, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ..config import Config
from ..config_files import overlay, read_table
from ..errors import MetamodelError
from ..eval.sweep import Sweep
from ..progress import Progress
from ..run.sweeping import SWEEP_FILE, failures, read_sweep
from ..storage import read_json, read_metrics, sole_writer, write_text
from .curves import Metrics, learning_figure
from .drawing import Results
from .exports import as_csv
from .files import write_figures, write_tables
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
from .sweep_plots import sweep_figures
from .sweep_tables import RULE, baseline_text, full_sheet, sweep_sheet, verdicts
from .tables import (
    controls_sheet,
    model_sheet,
    number,
    played,
    ranges_text,
    representation_sheet,
    returns_sheet,
    unsolved_note,
)

REPORT_FILE = "report.html"


def write_report(folder: Path) -> Path:
    results, metrics = read_json(folder / "results.json"), read_metrics(folder / "metrics.jsonl")
    config = folder / "config.toml"
    settings = overlay(Config(), read_table(config) if config.exists() else {})
    sweep = read_sweep(folder)
    sheets = {
        "returns": returns_sheet(results),
        "controls": controls_sheet(results),
        "model": model_sheet(results),
        "representation": representation_sheet(results),
    }
    predictions = [
        (title(name), scores, column_sheet(name, scores), horizon_sheet(name, scores))
        for name, scores in results["predictions"].items()
    ]
    for place, (*_, by_column, by_horizon) in enumerate(predictions, start=1):
        sheets |= {f"columns_{place}": by_column, f"horizons_{place}": by_horizon}
    write_tables(folder, sheets)
    return write_page(
        folder,
        "run",
        name=results["env"] or folder.resolve().name,
        results=results,
        headline=shown_rows(results) if results["rows"] else {},
        predictions=predictions,
        images=_images(folder, results, metrics, sweep),
        facts=_facts(results, metrics, settings),
        config=config.read_text(encoding="utf-8") if config.exists() else "",
        number=number,
        played=played,
        unsolved=unsolved_note(results["rows"]),
        **sheets,
        **_sweep_section(folder, sweep) if sweep else {"sweep": None},
    )


def write_sweep_report(folder: Path) -> Path:
    sweep = read_json(folder / SWEEP_FILE, "a sweep")
    section = _sweep_section(folder, sweep)
    write_tables(folder, {"sweep": (sheet := sweep_sheet(sweep))})
    return write_page(folder, "sweep", sheet=sheet, images=write_figures(folder, sweep_figures(sweep)), **section)


def _sweep_section(folder: Path, sweep: Sweep) -> dict[str, Any]:
    """Writes `sweep.csv`, and returns what a page says of the sweep."""
    write_text(folder / "sweep.csv", as_csv(full_sheet(sweep)))
    said = {"verdicts": verdicts(sweep), "failures": failures(sweep), "baseline": baseline_text(sweep), "rule": RULE}
    return {"sweep": sweep, **said}


def report_on(folder: Path, write: Callable[[Path], Path] = write_report) -> Path:
    """Writes the page of a finished run, sweep or study. Any failure is one line that says the results are safe."""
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


def _images(folder: Path, results: Results, metrics: Metrics, sweep: Sweep | None) -> dict[str, str]:
    figures = {
        **(sweep_figures(sweep) if sweep else {}),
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
    return write_figures(folder, figures)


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
        "Data": PureWindowsPath(settings.data).name,  # a page is passed around, so it names no folder
        "Fine-tuned from": PureWindowsPath(settings.start).name,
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
