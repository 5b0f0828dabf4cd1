"""Settle, on validation tasks, all that is chosen after training: intervals, the warning, the default planner."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from ..adapt.inference import OODThresholds
from ..collect.dataset import Dataset
from ..config import Planner
from ..config_files import overlay
from ..data.logs import Transitions
from ..eval.quality import band_scales, band_stretches, interval_scale, standard_scores
from ..meta_model import MetaModel
from ..train.rounds import Journal
from ..workers import Workers
from .protocol import Job, run_jobs, trials
from .results import paired_difference
from .trials import gather, with_context

CLEAR_LEAD = 2.0  # standard errors of the difference, task by task
BAND_PAIRS = 20


def validate(run: Journal, model: MetaModel, dataset: Dataset, workers: Workers) -> None:
    batches = trials(dataset, "validation", model.config.seed)
    names = [f"validation episodes {index}" for index in range(len(batches))]
    for name, trial in zip(names, batches, strict=True):
        workers.submit(name, gather, trial)
    gathered = dict(workers.results())
    pairs = [pair for name in names for pair in zip(*gathered[name], strict=True)]
    calibrate(model, pairs + [pair[::-1] for pair in pairs])

    planners = model.config.evaluation.planners
    jobs: list[Job] = [(with_context, trial, planners) for trial in batches]
    records = run_jobs(run, "validation", model, {"validation": jobs}, workers)["validation"]
    returns = {name: np.array([record["returns"][name] for record in records]) for name in planners}
    model.default_planner = choose_planner(returns)
    run.set_metrics("validation", [{f"{name}_return": fmean(each) for name, each in returns.items()}])


def choose_planner(returns: Mapping[Planner, np.ndarray]) -> Planner:
    """The best on average, but one fall decides a mean of few episodes, so `guided` has to lose clearly."""
    best = max(returns, key=lambda name: returns[name].mean())
    if "guided" not in returns:
        return best
    lead, error = paired_difference(returns[best], returns["guided"])
    return best if lead > CLEAR_LEAD * error else "guided"


def calibrate(model: MetaModel, pairs: Sequence[tuple[Transitions, Transitions]]) -> None:
    """From a context and a probe of each of some in-range tasks. The model must not have learned from the probes."""
    unmirrored = replace(model, config=overlay(model.config, {"adapt": {"mirror": False}}))
    episodes = {id(episode): episode for pair in pairs for episode in pair}
    estimates = {key: unmirrored.infer(episode) for key, episode in episodes.items()}
    model.thresholds = OODThresholds.of([estimates[id(probe)] for _, probe in pairs])
    scores = [standard_scores(model.dynamics([estimates[id(context)]]), probe) for context, probe in pairs]
    model.world.interval_scale *= interval_scale(scores)
    needed = [band_stretches(model.dynamics([estimates[id(context)]]), probe) for context, probe in pairs[:BAND_PAIRS]]
    model.world.band_scales *= band_scales(needed)
