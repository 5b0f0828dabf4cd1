"""Settle, on validation tasks, all that is chosen after training: intervals, the warning, the default planner."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from ..collect.dataset import Dataset
from ..config import Planner
from ..config_files import overlay
from ..data.logs import Transitions
from ..model.belief import Familiar
from ..model.meta_model import MetaModel
from ..model.quality import interval_scale, standard_scores
from ..workers import Workers
from .evaluate import Job, run_jobs, trials
from .results import paired_difference
from .run import Run
from .trials import gather, with_context

CLEAR_LEAD = 2.0  # standard errors of the difference, task by task


def validate(run: Run, model: MetaModel, dataset: Dataset, workers: Workers) -> None:
    batches = trials(dataset, "validation", model.config.seed)
    names = [f"validation episodes {index}" for index in range(len(batches))]
    for name, trial in zip(names, batches, strict=True):
        workers.submit(name, gather, trial)
    gathered = dict(workers.results())
    calibrate(model, *([episode for name in names for episode in gathered[name][part]] for part in (0, 1)))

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


def calibrate(model: MetaModel, contexts: Sequence[Transitions], probes: Sequence[Transitions]) -> None:
    """From two episodes of each of some in-range tasks. Each serves as the other's context."""
    unmirrored = replace(model, config=overlay(model.config, {"adapt": {"mirror": False}}))
    beliefs = [unmirrored.believe(episode) for episode in (*contexts, *probes)]
    model.familiar = Familiar.of([belief.novelty for belief in beliefs])
    pairs = zip(beliefs, (*probes, *contexts), strict=True)
    model.world.interval_scale *= interval_scale([standard_scores(model.dynamics([b]), other) for b, other in pairs])
