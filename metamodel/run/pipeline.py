"""The main job, from nothing to results. Every stage takes up where an interrupted run left it."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from textwrap import shorten

import torch

from ..collect.collector import complete, completing
from ..collect.dataset import Dataset
from ..config import Config, Planner, check_planners
from ..data.doubts import ReadingWarning, noting_doubts, summary
from ..data.logs import Logs, Transitions
from ..data.sampler import Sampler, episode_returns, sample_episodes
from ..errors import MetamodelError
from ..eval.prediction import score_predictions
from ..eval.protocol import evaluate, task_set
from ..eval.results import Results, assemble, merge_rows
from ..eval.trials import Record, model_records
from ..eval.validate import calibrate, choose_by_promise, validate
from ..meta_model import MODEL_FILE, MetaModel
from ..methods.backbone import Backbone
from ..methods.model_free import ModelFree, Trained, load_trained
from ..methods.registry import find_objective
from ..model.estimate import Thresholds
from ..planners.checks import usable_device
from ..seeds import torch_rng
from ..storage import read_json, write_json
from ..train.learning import TrainingData, learn, learn_on_workers
from ..train.policy import WATCHED
from ..train.stages import duration_text, learning_seconds
from ..workers import Workers, open_workers
from .fingerprint import fingerprint, users_package
from .folder import Run, open_run, resumed, stored_config
from .held_out import HeldOut, held_out_places, hold_out_tasks
from .memory import check_memory
from .sources import InMemory, open_dataset, own_logs, read_new
from .start import check_fits, load_model, starting_model, with_rehearsal
from .tensorboard import require_tensorboard

RESULTS_FILE = "results.json"


@dataclass(frozen=True)
class Resources:
    """Where the work runs. On a CPU, none of it changes the results."""

    workers: int = 0
    ray_address: str | None = None
    device: str = "cpu"
    quiet: bool = False
    cache: Path | None = None
    """Of datasets, if not the user's."""
    stages: Path | None = None
    """Where runs share their finished stages of learning."""
    tensorboard: bool = False

    @contextmanager
    def open(self, *configs: Config) -> Iterator[Workers]:
        modules = {users_package(name) for config in configs for name in (config.env, config.method)} - {""}
        threads = torch.get_num_threads()
        torch.set_num_threads(configs[0].threads)
        try:
            with open_workers(self.workers, self.ray_address, sorted(modules)) as workers:
                yield workers
        finally:
            torch.set_num_threads(threads)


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
    what_was_read = summary(logs) if logs else ""
    widths = logs.widths if logs else dataset.sizes if dataset else (0, 0)
    check_memory(config, *widths)
    if start:
        check_fits(start, config.data or config.env, widths, not logs or logs.has_rewards)
    config = replace(config, data_fingerprint=fingerprint(config, logs, dataset, start))
    held_out: dict[str, Transitions] = {}
    if own and not dataset:
        names = [own.names[place] for place in held_out_places(len(own.names), config.tasks.seed)]
        logs, spared = hold_out_tasks(own.logs, config.tasks.seed)
        held_out = dict(zip(names, spared, strict=True))
        what_was_read += f"; held out: {shorten(', '.join(names), 200)}" * bool(names)

    with (
        resources.open(config) as workers,
        open_run(folder, config, resources.quiet, resources.stages) as run,
        run.charting() if resources.tensorboard else nullcontext(),
    ):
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
            _learn(run, logs, dataset, start, workers, resources, device).save(folder / MODEL_FILE)
        elif dataset:
            complete(dataset, workers, run.progress)
        model = load_trained(folder)
        if dataset:
            results = assemble(model, dataset, evaluate(run, model, dataset, workers, config.evaluation.planners))
        elif held_out and isinstance(model, MetaModel):
            results = assemble(model, None, {"held_out": _held_out_records(model, list(held_out.values()))})
            results["predictions"] = {"held_out": _predictions(run, model, held_out) | {"warnings": []}}
        else:
            results = assemble(model, None, {})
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
        logs, names, columns = read_new(data, config, allow_pickle)
    check_fits(model, str(data), logs.widths)
    what_was_read = summary(logs)
    if model.world.domain.has_rewards and not logs.has_rewards:  # to a context, NaN is a reward that is not known
        logs.data.reward.fill_(torch.nan)
    model = replace(model, config=replace(config, columns=columns))
    recorded = stored_config(folder) if in_place else replace(config, columns=stored_config(folder).columns)
    with Resources().open(config), open_run(out, recorded) as run:
        _say_what_was_read(run, what_was_read, doubts, quiet=False)
        scores = _predictions(run, model, dict(zip(names, logs.tasks(), strict=True))) | {"warnings": doubts}
        results = read_json(out / RESULTS_FILE) if (out / RESULTS_FILE).exists() else assemble(model, None, {})
        results["predictions"] = results["predictions"] | {str(data): scores}
        write_json(out / RESULTS_FILE, results)
    return scores


def _predictions(run: Run, model: MetaModel, tasks: Mapping[str, Transitions]) -> Results:
    with run.progress.stage("predictions", len(tasks)) as advance:
        return score_predictions(model, tasks, advance)


def _held_out_records(model: MetaModel, tasks: Sequence[Transitions]) -> list[Record]:
    count = max(2 * model.config.tasks.validation_count, len(tasks))
    pairs = HeldOut.of(tasks, count, torch_rng(model.config.seed, "held out"))
    estimates = [*map(model.infer, pairs.contexts)]
    wrong = [*estimates[1:], estimates[0]] if len(tasks) > 1 else []
    return model_records(model, estimates, wrong, pairs.probes, pairs.contexts)


def reevaluate(folder: Path, out: Path, config: Config, planners: Sequence[Planner], resources: Resources) -> Results:
    """Score the model in `folder` under `config`. Rows in `out` for other planners are kept."""
    model, dataset = replace(load_trained(folder), config=config), open_dataset(config)
    check_planners(config, planners)
    if dataset is None:
        raise MetamodelError(
            f"{folder} was trained without --env, so there is no environment to evaluate it in; give logs as --data"
        )
    check_memory(config, *dataset.sizes, learns=False)
    in_place = out.resolve() == folder.resolve()
    if in_place and not (folder / RESULTS_FILE).exists():
        raise MetamodelError(f"{folder} is not finished: run its train command again, or give --out")
    recorded = replace(stored_config(folder), data=config.data) if in_place else config
    if config.evaluation.episodes > stored_config(folder).evaluation.episodes and model.default_planner not in planners:
        raise MetamodelError(
            f"--episodes are played by the default planner, {model.default_planner}; do not leave it out"
        )
    with resources.open(config) as workers, open_run(out, recorded, resources.quiet) as run:
        complete(dataset, workers, run.progress)
        _check_same_oracles(out, dataset)
        results = assemble(model, dataset, evaluate(run, model, dataset, workers, planners))
        if (out / RESULTS_FILE).exists():
            results = merge_rows(read_json(out / RESULTS_FILE), results)
        write_json(out / RESULTS_FILE, results)
        run.finish()
    return results


def _check_same_oracles(folder: Path, dataset: Dataset) -> None:
    """Rows from two datasets must not be mixed."""
    rows = read_json(folder / RESULTS_FILE)["rows"] if (folder / RESULTS_FILE).exists() else []
    for tasks, oracle in {(row["tasks"], tuple(row["task_oracle_returns"])) for row in rows}:
        if tuple(dataset.policies(task_set(tasks))["oracle"][: len(oracle)].tolist()) != oracle:
            raise MetamodelError(f"the results in {folder} are from other data than is here now; give another --out")


def _say_what_was_read(run: Run, what: str, doubts: list[str], quiet: bool) -> None:
    run.progress.say(f"data: {what}")
    for doubt in doubts:
        run.progress.say(f"warning: {doubt}")
        if quiet:
            warnings.warn(ReadingWarning(doubt), stacklevel=5)


def _learn(
    run: Run,
    own: Logs | None,
    dataset: Dataset | None,
    start: MetaModel | None,
    workers: Workers,
    resources: Resources,
    device: torch.device,
) -> Trained:
    config, on_cluster = run.config, resources.ray_address and device.type == "cpu"
    with ExitStack() as meanwhile:
        if dataset and resources.workers > 1 and not on_cluster:  # learning needs the logs, but not the oracles
            tend_oracles = meanwhile.enter_context(completing(dataset, workers, run.progress))
            meanwhile.enter_context(run.tending(tend_oracles))
        elif dataset:
            complete(dataset, workers, run.progress)
        logs = dataset.cut.logs if dataset and not own else own
        assert logs is not None  # a config names a family, data or both
        run.set_metrics("data", _data_curve(logs) if logs.has_rewards else [])
        watched = dataset.benchmark.tasks["train"][:WATCHED] if dataset and not own else None
        logs = with_rehearsal(logs, start) if start else logs
        data = TrainingData(
            logs, dataset.benchmark.family if dataset else None, watched, start.world if start else None
        )
        learned = learn_on_workers(run, data, workers) if on_cluster else learn(run, data, device)
    run.share_stages()
    if isinstance(learned, Backbone):
        return ModelFree(config, learned)
    best_share = config.policy.best_share if logs.has_rewards else 1.0
    memory = sample_episodes(logs, config.adapt.memory_rows, best_share, torch_rng(config.seed, "memory"))
    model = MetaModel(config, *learned, memory, Thresholds(), "guided")
    if dataset:
        validate(run, model, dataset, workers)
    else:
        sampler, pairs = Sampler(logs, config.model.held_out), 4 * config.tasks.validation_count
        blocks = sampler.held_out_pairs(pairs, torch_rng(config.seed, "calibration"))
        calibrate(model, blocks)
        choose_by_promise(model, [context for context, _ in blocks[: config.tasks.validation_count]])
    return model


def _data_curve(logs: Logs, points: int = 10) -> list[dict[str, float]]:
    """The mean logged return through each tenth of the tasks' logs."""
    (starts, lengths), scores = logs.episodes, episode_returns(logs)
    task = logs.task_of(starts)
    # By where each episode ends, so that the curve always reaches the end of the logs.
    part = ((starts + lengths - logs.offsets[task]) * points - 1) // logs.offsets.diff()[task]
    return [
        {"step": (index + 1) * logs.data.size // points, "return": scores[part == index].mean().item()}
        for index in part.unique().tolist()
    ]
