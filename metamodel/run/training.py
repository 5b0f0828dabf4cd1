"""From logs to a finished model: its history, what is held out, the learning, and its calibration."""

from contextlib import ExitStack
from textwrap import shorten

import torch

from ..collect.collector import complete, completing
from ..collect.dataset import Dataset
from ..config import Config
from ..data.history import Layout
from ..data.logs import Logs
from ..data.sampler import Sampler, episode_returns, sample_episodes
from ..envs.registry import FAMILIES
from ..eval.validate import calibrate, validate
from ..meta_model import MetaModel
from ..methods.backbone import Backbone
from ..methods.model_free import ModelFree, Trained
from ..seeds import torch_rng
from ..train.history import choose_history
from ..train.learning import Parts, TrainingData, learn, learn_on_workers
from ..train.policy import WATCHED
from ..workers import Workers
from .folder import Run
from .held_out import Split, hold_out
from .resources import Resources
from .sources import OwnLogs
from .start import with_rehearsal
from .verdict import verdict_on


def trained(
    run: Run,
    own: OwnLogs | None,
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
        logs = dataset.cut.logs if dataset and not own else own and own.logs
        assert logs  # a config names a family, data or both
        run.set_metrics("data", _data_curve(logs) if logs.has_rewards else [])
        logs = Layout.of(logs)._replace(history=_history(run, logs, start, is_own=bool(own))).logs(logs)
        split = Split(logs, logs, {})
        if own and not dataset and not config.model_free:
            split = hold_out(logs, own.names, config.tasks.seed)
        if split.spared:
            run.progress.say(f"held out at first: {shorten(', '.join(split.spared), 200)}")
        logs, kept = (with_rehearsal(each, start) if start else each for each in (split.logs, split.kept))
        family = dataset.benchmark.family if dataset else None
        watched = dataset.benchmark.tasks["train"][:WATCHED] if dataset and not own else None
        data = TrainingData(logs, family, watched, start.world if start else None, kept if split.spared else None)
        learned = learn_on_workers(run, data, workers) if on_cluster else learn(run, data, device)
    run.share_stages()
    if isinstance(learned, Backbone):
        return ModelFree(config, learned)
    if learned.judged:
        judged = _assembled(config, Parts(*learned.judged, learned.policies), kept)
        _calibrate_on_logs(judged, kept, split.kept.task_count)
        run.save("verdict", {}, verdict_on(run, judged, split.spared))
    model = _assembled(config, learned, logs)
    model.obs_names = tuple(config.columns.obs or (family.obs_names if family else ()))
    model.time_step = (own.time_step if own else 0.0) or (start.time_step if start else 0.0)
    if dataset:
        validate(run, model, learned.policies, dataset, workers)
    else:
        _calibrate_on_logs(model, logs, split.logs.task_count)
    return model


def _history(run: Run, logs: Logs, start: MetaModel | None, is_own: bool) -> int:
    config = run.config
    if start:
        return start.world.domain.layout.history
    is_markov = config.model_free or (not is_own and config.env in FAMILIES)
    return 0 if is_markov and config.model.history == "auto" else choose_history(run, logs)


def _assembled(config: Config, parts: Parts, logs: Logs) -> MetaModel:
    best_share = config.policy.best_share if logs.has_rewards else 1.0
    memory = sample_episodes(logs, config.adapt.memory_rows, best_share, torch_rng(config.seed, "memory"))
    radius, policy = [*parts.policies.by_radius.items()][-1]
    return MetaModel(config, parts.world, parts.space, policy, parts.policies.clone, memory, radius)


def _calibrate_on_logs(model: MetaModel, logs: Logs, new_tasks: int) -> None:
    """On the first `new_tasks`: a model that this one goes on from has trained on all of the rest."""
    config = model.config
    sampler, pairs = Sampler(logs, config.model.held_out), 4 * config.tasks.validation_count
    calibrate(model, sampler.held_out_pairs(pairs, new_tasks, torch_rng(config.seed, "calibration")))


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
