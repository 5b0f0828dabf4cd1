"""All that is chosen after training, on validation tasks: intervals, the warning, the policy and the planner."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from ..adapt.choice import LOSS, RADII, Rewards
from ..adapt.held_out import CLEARLY
from ..adapt.imagination import logged_sample
from ..collect.dataset import Dataset
from ..config import Planner
from ..config_files import overlay
from ..data.logs import Transitions
from ..eval.quality import band_scales, band_stretches, interval_scale, standard_scores
from ..meta_model import MetaModel
from ..model.task import Thresholds
from ..train.policy import Candidates
from ..train.rounds import Journal
from ..workers import Workers
from .protocol import Job, run_jobs, trials
from .results import paired_difference
from .trials import as_states, gather, with_context, with_policies

CLEAR_LEAD = 2.0  # standard errors of the difference, task by task
BAND_PAIRS = 20
PLAINEST_FIRST = ("policy", "guided", "gradient", "mpc")


def validate(run: Journal, model: MetaModel, policies: Candidates, dataset: Dataset, workers: Workers) -> None:
    batches = trials(dataset, "validation", model.config.seed)
    names = [f"validation episodes {index}" for index in range(len(batches))]
    for name, trial in zip(names, batches, strict=True):
        workers.submit(name, gather, trial)
    gathered = dict(workers.results())
    pairs = [pair for name in names for pair in zip(*(as_states(model, some) for some in gathered[name]), strict=True)]
    calibrate(model, pairs + [pair[::-1] for pair in pairs])

    jobs: list[Job] = [(with_policies, trial) for trial in batches]
    given = model, [policies.clone, *policies.by_radius.values()]
    records = run_jobs(run, "offline policies", model.config, given, {"validation": jobs}, workers)["validation"]
    cloned, *learned = np.mean([record["returns"] for record in records], axis=0).tolist()
    by_radius, steps = dict(zip(policies.by_radius, learned, strict=True)), dataset.benchmark.family.episode_steps
    choose_policy(model, policies, cloned, by_radius, steps)
    found = {f"radius_{radius:g}_return": earned for radius, earned in by_radius.items()}
    run.set_metrics("offline policies", [{"clone_return": cloned, **found, "radius": model.radius}])

    planners = model.config.evaluation.planners
    jobs = [(with_context, trial, planners) for trial in batches]
    records = run_jobs(run, "validation", model.config, model, {"validation": jobs}, workers)["validation"]
    returns = {name: np.array([record["returns"][name] for record in records]) for name in planners}
    model.default_planner = choose_planner(returns)
    run.set_metrics("validation", [{f"{name}_return": fmean(each) for name, each in returns.items()}])


def choose_policy(
    model: MetaModel, policies: Candidates, cloned: float, by_radius: Mapping[float, float], steps: int
) -> None:
    """From the mean returns of the clone, and of the policy of each radius: the best policy, and the widest radius
    that does about as well.

    Experts' logs are hard to better. But if even that policy is a bad trial beside their clone, it has exploited the
    model, and is no use in any task."""
    scale = Rewards.of(steps * logged_sample(model.memory).reward, model.world.domain.can_end)
    most = max(by_radius.values())
    # In a new task the model has that task's own rows too, and so bears the middle radius at least.
    model.radius = max(r for r, own in by_radius.items() if r <= RADII[1] or not scale.falls_short(own, most, CLEARLY))
    model.policy, model.clone_leads = policies.by_radius[max(by_radius, key=by_radius.__getitem__)], cloned > most
    if scale.falls_short(most, cloned, LOSS):
        model.policy, model.radius = policies.clone, min(by_radius)


def choose_planner(returns: Mapping[Planner, np.ndarray]) -> Planner:
    """The best on average, if it clearly beats the plainest. A search trusts the model more than the policy has
    learned to, which costs falls that a few episodes in familiar tasks do not show."""
    best, plainest = max(returns, key=lambda name: returns[name].mean()), min(returns, key=PLAINEST_FIRST.index)
    lead, error = paired_difference(returns[best], returns[plainest])
    return best if lead > CLEAR_LEAD * error else plainest


def calibrate(model: MetaModel, pairs: Sequence[tuple[Transitions, Transitions]]) -> None:
    """From a context and a probe of each of some in-range tasks. The model must not have learned from the probes."""
    unmirrored = replace(model, config=overlay(model.config, {"adapt": {"mirror": False}}))
    episodes = {id(episode): episode for pair in pairs for episode in pair}
    estimates = {key: unmirrored.infer(episode) for key, episode in episodes.items()}
    model.thresholds = Thresholds.of([estimates[id(probe)] for _, probe in pairs])
    scores = [standard_scores(model.dynamics([estimates[id(context)]]), probe) for context, probe in pairs]
    model.world.interval_scale *= interval_scale(scores)

    def needed(pairs: Sequence[tuple[Transitions, Transitions]]) -> Tensor:
        stretches = [band_stretches(model.dynamics([estimates[id(context)]]), probe) for context, probe in pairs]
        return band_scales(stretches, len(torch.cat([probe.obs for _, probe in pairs]).unique(dim=0)))

    # Both ways round, since short logs have few probes, and those may all be calm.
    model.world.band_scales *= needed(pairs[:BAND_PAIRS]).maximum(needed([pair[::-1] for pair in pairs[:BAND_PAIRS]]))
