"""Run the trials of every test condition on the workers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..collect.dataset import Dataset
from ..config import Config, Planner
from ..errors import MetamodelError
from ..meta_model import MetaModel
from ..methods.model_free import Trained
from ..train.rounds import Journal
from ..workers import Workers
from ..workers.users_code import code_digest
from . import own_agent
from .jobs import Call, outcomes
from .trials import Record, Trial, few_shot, with_context

BATCH = 10  # tasks planned for at once; fixed, so that results do not depend on the number of workers

Job = tuple[Callable[..., list[Record]], Trial, *tuple[Any, ...]]
Records = dict[str, list[Record]]  # of each condition, one a task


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
    has_oracle = name in dataset.oracle_sets and (name != "iid" or dataset.is_trained)
    own = training + (dataset.checkpoints(name) if has_oracle else [])
    if dataset.config.quality != "all":
        own = [training[stage] for stage in dataset.cut.stages]
    told, training_tasks = benchmark.told(name), benchmark.told("train")
    return [
        Trial(
            seed,
            condition,
            benchmark.family,
            range(part[0], part[-1] + 1),
            told.rows(part),
            own,
            training,
            training_tasks,
        )
        for part in np.array_split(np.arange(len(told.tasks)), -(-len(told.tasks) // BATCH))
    ]


def evaluate(
    run: Journal, model: Trained, dataset: Dataset, workers: Workers, planners: Sequence[Planner], lenient: bool = False
) -> Records:
    """`lenient` is as in `run_jobs`."""
    settings = model.config.evaluation
    curve = (few_shot, settings.episodes) if model.default_planner in planners else None
    size = 1 if isinstance(model, MetaModel) else BATCH  # each such agent learns a model of its own
    jobs = _jobs(model.config, dataset, (with_context, planners), curve, size)
    longest_first = dict(sorted(jobs.items(), key=lambda group: not group[0].startswith("task_")))
    records = run_jobs(run, "evaluation", model.config, model, longest_first, workers, lenient)
    return {name: records[name] for name in jobs}


def evaluate_agent(run: Journal, model: Trained, dataset: Dataset, workers: Workers, name: str) -> Records:
    """Of a user's `module:make`. A task that fails has its `failure` as its record."""
    curve = own_agent.few_shot, name, model.config.evaluation.episodes
    jobs = _jobs(model.config, dataset, (own_agent.with_context, name), curve, 1)
    key = model.config, code_digest(name.partition(":")[0])
    return run_jobs(run, "agent", key, model, jobs, workers, lenient=True)


def _jobs(config: Config, dataset: Dataset, scoring: Call, curve: Call | None, size: int) -> dict[str, list[Job]]:
    """`scoring` for each batch of each condition, and `curve` for every `size` tasks of the learning curve."""
    settings, conditions = config.evaluation, conditions_of(dataset)
    batches = {condition: trials(dataset, condition, config.seed) for condition in reversed(conditions)}
    jobs: dict[str, list[Job]] = {}
    count = settings.curve_tasks or config.tasks.test_count
    if curve and (settings.few_shot or settings.episodes):
        parts = (
            trial.part(start, min(start + size, count - trial.numbers[0]))
            for trial in batches[hardest(conditions)]
            for start in range(0, len(trial.tasks), size)
            if trial.numbers[start] < count
        )
        jobs["few_shot"] = [(curve[0], part, *curve[1:]) for part in parts]
    stand_in = batches["behavior_ood"][0] if settings.controls else None
    for condition, some in batches.items():
        jobs[condition] = [(scoring[0], replace(trial, stand_in=stand_in), *scoring[1:]) for trial in some]
    return jobs


def run_jobs(
    run: Journal,
    title: str,
    key: object,
    given: object,
    jobs: Mapping[str, Sequence[Job]],
    workers: Workers,
    lenient: bool = False,
) -> Records:
    """Each job is first passed `given`. A failure is raised once the other jobs have finished and are saved.

    If `lenient`, the tasks of a job that failed are tried one by one, and one that fails again has its `failure` as
    its record. That is raised only if no task is left.
    """
    key = key, [job[2:] for some in jobs.values() for job in some]
    named = {_name(group, job): job for group, some in jobs.items() for job in some}
    found = outcomes(run, title, key, given, named, workers)
    if (failed := [name for name in named if isinstance(found[name], MetamodelError)]) and not lenient:
        raise found[failed[0]]

    def parts(job: Job) -> list[Job]:
        return [(job[0], job[1].part(place, place + 1), *job[2:]) for place in range(len(job[1].tasks))]

    final = [
        (group, part)
        for group, some in jobs.items()
        for job in some
        for part in (parts(job) if _name(group, job) in failed else [job])
    ]
    if alone := {_name(*pair): pair[1] for pair in final if _name(*pair) not in found}:
        found |= outcomes(run, f"{title}, task by task", key, given, alone, workers)
    records: Records = {group: [] for group in jobs}
    for group, job in final:
        outcome = found[_name(group, job)]
        records[group] += [{"failure": str(outcome)}] if isinstance(outcome, MetamodelError) else outcome
    if all("failure" in record for some in records.values() for record in some):
        raise MetamodelError(f"every task failed, such as this one: {[*records.values()][-1][0]['failure']}")
    return records


def _name(group: str, job: Job) -> str:
    first, last = job[1].numbers[0], job[1].numbers[-1]
    return f"{group}, tasks {first} to {last}" if first < last else f"{group}, task {first}"
