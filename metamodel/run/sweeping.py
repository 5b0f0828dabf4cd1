"""A sweep's folder, and the small sweep in a run's."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path

from ..collect.benchmark import Benchmark
from ..config import check_planners
from ..config_files import differences
from ..envs.registry import named_modules
from ..errors import MetamodelError
from ..eval.sweep import Request, Sweep, sweep
from ..meta_model import MODEL_FILE
from ..methods.model_free import Trained
from ..storage import read_json, sole_writer, write_json
from ..workers import Workers
from ..workers.users_code import code_digest
from .folder import Run
from .resources import Resources

SWEEP_FILE = "sweep.json"
SMALL_REPEATS, SMALL_PARAMETERS = 3, 4


def sweep_into(out: Path, model: Trained, source: Path, request: Request, resources: Resources) -> Sweep:
    """`source` is where the model is stored. The same call again runs only the tasks that have no result yet."""
    config = model.config
    if not config.env:
        raise MetamodelError(f"{source} was trained without --env, so there is no environment to sweep")
    check_planners(config, [request.planner])
    benchmark = Benchmark.of(config)
    request.lines(benchmark)  # refuses bad ranges before anything is written
    with (source if source.is_file() else source / MODEL_FILE).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    asked = json.loads(json.dumps({"model": digest, "request": asdict(request)}))
    code = code_digest(*named_modules(config.env, config.method))

    with resources.open(config) as workers, sole_writer(out):
        stored = _stored_sweep(out, asked)
        run = Run(out, config, resources.quiet)
        if stored.get("code") == code and not failures(stored):
            run.progress.say(f"{out} is already finished")
            return stored
        write_json(out / SWEEP_FILE, asked)
        found = sweep(run, model, benchmark, request, workers, code) | asked | {"code": code}
        write_json(out / SWEEP_FILE, found)
        if not failures(found):
            run.finish()
    return found


def small_sweep(run: Run, model: Trained, benchmark: Benchmark, workers: Workers) -> None:
    """Of the first few parameters, starting with those that have a test range."""
    if points := model.config.evaluation.sweep_points:
        tested = {name for boxes in benchmark.split.test_ranges.values() for box in boxes for name in box}
        names = sorted(benchmark.family.parameters, key=lambda name: name not in tested)[:SMALL_PARAMETERS]
        request = Request(model.default_planner, points, SMALL_REPEATS, vary=dict.fromkeys(names), shares_context=True)
        write_json(run.folder / SWEEP_FILE, sweep(run, model, benchmark, request, workers))


def read_sweep(folder: Path) -> Sweep | None:
    """None unless the folder has one that ran to its end."""
    found = read_json(folder / SWEEP_FILE, "a sweep") if (folder / SWEEP_FILE).exists() else {}
    return found if "parameters" in found else None


def failures(found: Sweep) -> list[str]:
    points = [found["baseline"], *(point for line in found["parameters"].values() for point in line["points"])]
    return list(dict.fromkeys(point["failure"] for point in points if "failure" in point))


def _stored_sweep(out: Path, asked: Sweep) -> Sweep:
    if (out / "config.toml").exists() or not (out / SWEEP_FILE).exists():
        if any(not path.name.startswith(".") for path in out.iterdir()):
            raise MetamodelError(f"{out} already holds something else; choose another --out")
        return {}
    stored = read_json(out / SWEEP_FILE, "a sweep")
    if stored["model"] != asked["model"]:
        raise MetamodelError(f"{out} holds the sweep of another model; choose another --out")
    if stored["request"] != asked["request"]:
        changed = next(differences(stored["request"], asked["request"]), "it varies other parameters")
        raise MetamodelError(f"{out} holds another sweep: {changed}. Choose another --out")
    return stored
