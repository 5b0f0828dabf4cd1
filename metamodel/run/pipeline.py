"""The main job, from nothing to results. Every stage takes up where an interrupted run left it."""

import warnings
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch

from ..collect.collector import complete
from ..config import Config
from ..data.clock import check_time_step
from ..data.doubts import ReadingWarning, noting_doubts, summary
from ..data.history import Layout
from ..errors import MetamodelError, within_memory
from ..eval.protocol import evaluate
from ..eval.results import Results, assemble
from ..meta_model import MODEL_FILE
from ..methods.model_free import load_trained
from ..methods.registry import find_objective
from ..planners.checks import usable_device
from ..storage import read_json, write_json
from ..train.history import check_history
from ..train.stages import duration_text, learning_seconds
from .fingerprint import fingerprint
from .folder import Run, open_run, resumed, stored_config
from .memory import check_memory
from .resources import Resources
from .sizing import sized_for
from .sources import InMemory, open_dataset, own_logs, read_new
from .start import check_fits, load_model, starting_model
from .sweeping import small_sweep
from .tensorboard import charting, require_tensorboard
from .training import trained
from .verdict import NO_VERDICT, predictions

RESULTS_FILE = "results.json"


@within_memory("this run", "Use a shorter model.history, fewer columns or fewer episodes")
def train(
    config: Config, folder: Path, resources: Resources, in_memory: InMemory = None, allow_pickle: bool = False
) -> Results:
    config = resumed(folder, config)
    device, dataset = usable_device(resources.device), open_dataset(config, resources.cache)
    find_objective(config.method)
    if resources.tensorboard:
        require_tensorboard()
    start = starting_model(config, folder) if config.start else None
    with noting_doubts() as doubts:
        own = own_logs(config, dataset, in_memory, allow_pickle)
    logs, config = (own.logs, replace(config, columns=own.columns)) if own else (None, config)
    if logs and not (dataset or (folder / "config.toml").exists()):
        config = sized_for(logs, config)
    what_was_read = summary(logs) if logs else ""
    layout = Layout.of(logs) if logs else Layout(*dataset.sizes if dataset else (0, 0))
    check_memory(config, layout.size, layout.action)
    if layout.exogenous and config.model_free:
        raise MetamodelError("exogenous inputs need a model, and this run is model-free")
    history = start.world.domain.layout.history if start else config.model.history
    if logs and history != "auto":
        check_history(logs, history)
    if start:
        check_fits(start, config.data or config.env, layout, not logs or logs.has_rewards)
        check_time_step(config.data, own.time_step if own else 0, start.time_step)
    config = replace(config, data_fingerprint=fingerprint(config, logs, dataset, start))

    with (
        resources.open(config) as workers,
        open_run(folder, config, resources.quiet, resources.stages) as run,
        charting(run) if resources.tensorboard else nullcontext(),
    ):
        run.listeners += [resources.callback] if resources.callback else []
        if (folder / RESULTS_FILE).exists():
            load_trained(folder)  # a damaged model must not pass for a finished run
            run.finish()  # in case it was stopped just after writing its results
            run.progress.say(f"{folder} is already finished")
            return read_json(folder / RESULTS_FILE)
        if what_was_read:
            _say_what_was_read(run, what_was_read, doubts, resources.quiet)
        if config.preset == "paper":
            run.progress.say(f"learning will take roughly {duration_text(learning_seconds(config))} on this CPU")
        if not (folder / MODEL_FILE).exists():
            trained(run, own, dataset, start, workers, resources, device).save(folder / MODEL_FILE)
        elif dataset:
            complete(dataset, workers, run.progress)
        model = load_trained(folder)
        if dataset:
            results = assemble(model, dataset, evaluate(run, model, dataset, workers, config.evaluation.planners))
            small_sweep(run, model, dataset.benchmark, workers)
        else:
            verdict = run.restore("verdict")[1] or NO_VERDICT
            results = assemble(model, None, verdict["records"]) | {"predictions": verdict["predictions"]}
        results |= {"seconds": run.progress.seconds, "warnings": doubts}
        write_json(folder / RESULTS_FILE, results)
        run.finish()
    return results


def evaluate_on_logs(folder: Path, out: Path, config: Config, data: Path, allow_pickle: bool) -> Results:
    """Score the predictions of the model in `folder` on `data`, and add those scores to the results in `out`."""
    model, in_place = load_model(folder, "predict with"), out.resolve() == folder.resolve()
    if in_place and not (folder / RESULTS_FILE).exists():
        raise MetamodelError(f"{folder} is not finished: run its train command again, or give --out")
    with noting_doubts() as doubts:
        logs, names, columns = read_new(data, config, allow_pickle, model.time_step)
    check_fits(model, str(data), Layout.of(logs))
    what_was_read, layout = summary(logs), model.world.domain.layout
    layout.check_long_enough(str(data), logs.data, layout.history)
    logs = layout.logs(logs)
    if model.world.domain.has_rewards and not logs.has_rewards:  # to a context, NaN is a reward that is not known
        logs.data.reward.fill_(torch.nan)
    recorded = stored_config(folder) if in_place else replace(config, columns=model.config.columns)
    model = replace(model, config=replace(config, columns=columns))
    with Resources().open(config), open_run(out, recorded) as run:
        _say_what_was_read(run, what_was_read, doubts, quiet=False)
        scores = predictions(run, model, dict(zip(names, logs.tasks(), strict=True))) | {"warnings": doubts}
        results = read_json(out / RESULTS_FILE) if (out / RESULTS_FILE).exists() else assemble(model, None, {})
        results["predictions"] = results["predictions"] | {str(data): scores}
        write_json(out / RESULTS_FILE, results)
    return scores


def _say_what_was_read(run: Run, what: str, doubts: list[str], quiet: bool) -> None:
    run.progress.say(f"data: {what}")
    for doubt in doubts:
        run.progress.say(f"warning: {doubt}")
        if quiet:
            warnings.warn(ReadingWarning(doubt), stacklevel=6)
