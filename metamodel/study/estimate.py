"""What a study would run, and for roughly how long."""

import time
from functools import cache

import torch

from ..collect.dataset import Dataset
from ..collect.simulators import Simulators, random_actions
from ..config import Config
from ..report.tables import Sheet
from ..train.stages import duration_text, imagination_cost, learning_seconds, update_seconds
from .record import Record
from .running import datasets_of

TIMED_STEPS = 50


def plan_sheet(record: Record, workers: int) -> Sheet:
    datasets, cells = datasets_of(record.study, record.folder), record.study.cells
    left = {
        cell.name: _run_seconds(cell.config, datasets[cell.name]) for cell in cells if cell.name not in record.results
    }
    lacking = {datasets[name] for name in left if datasets[name].missing()}
    total = sum(left.values()) + sum(map(_collection_seconds, lacking))
    rows = [
        [
            *(cell.config.env, cell.config.split, cell.variant, str(cell.config.seed)),
            f"{left[cell.name] / 60:.1f}" if cell.name in left else "done",
        ]
        for cell in cells
    ]
    shared = total / min(max(workers, 1), max(len(left), 1))
    note = (
        f"To do: {len(left)} runs and {len(lacking)} datasets, roughly {duration_text(total)} of one core, "
        f"or {duration_text(shared)} with --workers {workers}. Expect that to be off by up to a factor of 2."
    )
    return Sheet(record.study.title, ["family", "split", "variant", "seed", "minutes"], 3, rows, note)


def _collection_seconds(dataset: Dataset) -> float:
    settings = dataset.config.collect
    update = update_seconds(1e-3, 4 * settings.learner.batch * settings.learner.width**2)
    jobs = [(dataset.job(name).steps, name == "train", not dataset.shipped_path(name)) for name in dataset.missing()]
    return sum(
        steps * (_step_seconds(dataset) + trains * update / settings.steps_per_update)
        for steps, logs, trains in jobs
        if logs or trains
    )


def _run_seconds(config: Config, dataset: Dataset) -> float:
    each = 2 + len(config.evaluation.planners) + 2 * config.evaluation.controls
    episodes = config.tasks.test_count * ((1 + len(dataset.test_sets)) * each + 1 + config.evaluation.episodes)
    planning = 0 if config.model_free else 4e-4
    playing = episodes * dataset.benchmark.family.episode_steps * (_step_seconds(dataset) + planning)
    rounds = config.tasks.test_count * (len(dataset.test_sets) - 1)
    rounds += (config.evaluation.curve_tasks or config.tasks.test_count) * config.evaluation.episodes
    adapting = rounds * config.adapt.dyna_updates * 1.4 * update_seconds(*imagination_cost(config, dataset.sizes[1]))
    return learning_seconds(config) + playing + adapting * (not config.model_free)


@cache
def _step_seconds(dataset: Dataset) -> float:
    family = dataset.benchmark.family
    simulators = Simulators(family, dataset.benchmark.tasks["train"][:1])
    act = random_actions(family, torch.Generator())
    simulators.reset(0, 0)
    start = time.perf_counter()
    for _ in range(TIMED_STEPS):
        step = simulators.step(act(torch.zeros(1, 1)))
        if step.terminated | step.truncated:
            simulators.reset(0, 0)
    return (time.perf_counter() - start) / TIMED_STEPS
