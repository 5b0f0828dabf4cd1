"""Run the trials of every test condition on the workers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..collect.dataset import Dataset
from ..config import Config, Planner
from ..meta_model import MetaModel
from ..methods.model_free import Trained
from ..seeds import seed_for
from ..train.rounds import Journal
from ..workers import Workers
from .trials import Record, Trial, few_shot, with_context

BATCH = 10  # tasks planned for at once; fixed, so that results do not depend on the number of workers

Job = tuple[Callable[..., list[Record]], Trial, *tuple[Any, ...]]


def task_set(condition: str) -> str:
    return "iid" if condition == "behavior_ood" else condition.removeprefix("task_")


def conditions_of(dataset: Dataset) -> list[str]:
    return ["iid", "behavior_ood", *(f"task_{name}" for name in dataset.test_sets[1:])]


def hardest(conditions: Sequence[str]) -> str:
    """Where the few-shot agent is tried."""
    return "task_ood" if "task_ood" in conditions else conditions[-1]


def trials(dataset: Dataset, condition: str, seed: int) -> list[Trial]:
    name, benchmark = task_set(condition), dataset.benchmark
    training = dataset.checkpoints("train")
    # An oracle goes on from the last training checkpoint, so the earlier ones are its past as well.
    has_oracle = name in dataset.test_sets and not (name == "iid" and dataset.is_shipped)
    own = training + (dataset.checkpoints(name) if has_oracle else [])
    if dataset.config.quality != "all":
        own = [training[stage] for stage in dataset.cut.stages]
    tasks, features = benchmark.tasks[name], benchmark.features(name)
    return [
        Trial(
            seed,
            condition,
            benchmark.family,
            range(part[0], part[-1] + 1),
            tasks[part],
            features[part],
            own,
            training,
            benchmark.features("train"),
        )
        for part in np.array_split(np.arange(len(tasks)), -(-len(tasks) // BATCH))
    ]


def evaluate(
    run: Journal, model: Trained, dataset: Dataset, workers: Workers, planners: Sequence[Planner]
) -> dict[str, list[Record]]:
    """Each condition's records, one a task."""
    settings, seed = model.config.evaluation, model.config.seed
    conditions = conditions_of(dataset)
    batches = {condition: trials(dataset, condition, seed) for condition in reversed(conditions)}
    jobs: dict[str, list[Job]] = {}
    count = settings.curve_tasks or model.config.tasks.test_count
    if model.default_planner in planners and (settings.few_shot or settings.episodes):
        size = 1 if isinstance(model, MetaModel) else BATCH  # each such agent learns a model of its own
        parts = (
            trial.part(start, min(start + size, count - trial.numbers[0]))
            for trial in batches[hardest(conditions)]
            for start in range(0, len(trial.tasks), size)
            if trial.numbers[start] < count
        )
        jobs["few_shot"] = [(few_shot, part, settings.episodes) for part in parts]
    stand_in = batches["behavior_ood"][0] if settings.controls else None
    for condition, some in batches.items():
        jobs[condition] = [(with_context, replace(trial, stand_in=stand_in), planners) for trial in some]
    longest_first = dict(sorted(jobs.items(), key=lambda group: not group[0].startswith("task_")))
    records = run_jobs(run, "evaluation", model.config, model, longest_first, workers)
    return {name: records[name] for name in jobs}


def run_jobs(
    run: Journal, title: str, config: Config, given: object, jobs: Mapping[str, Sequence[Job]], workers: Workers
) -> dict[str, list[Record]]:
    """Each job is first passed `given`. Finished jobs are saved as they come, and are not run again."""
    named = {
        f"{group}, tasks {job[1].numbers[0]} to {job[1].numbers[-1]}": (group, job)
        for group, some in jobs.items()
        for job in some
    }
    stage = f"{title}-{seed_for(config, [(name, job[2:]) for name, (_, job) in named.items()]):x}"
    done = run.restore(stage)[1]
    with run.progress.stage(title, len(named), len(done)) as advance:
        if waiting := [name for name in named if name not in done]:
            shared = workers.share(given)
        for name in waiting:
            function, *arguments = named[name][1]
            workers.submit(name, function, shared, *arguments)
        for name, records in workers.results():
            done[name] = records
            run.save(stage, {}, done)
            advance(1)
    return {group: [record for name in named if named[name][0] == group for record in done[name]] for group in jobs}
