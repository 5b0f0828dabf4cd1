"""Fill in whatever a dataset lacks, stage by stage on the workers, saving after each stage."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from filelock import Timeout

from ..data.logs import Logs, Transitions
from ..planners.actor_critic import ActorCritic
from ..planners.sac import SAC
from ..progress import Progress
from ..storage import Tensors, nested, read_tensors, section, write_json, write_tensors
from ..workers import Workers
from .behaviour import reference_returns, roll_out
from .dataset import MANIFEST, REMEDY, Dataset
from .sac import BUDGET_SHARE, SacJob, train_stage

JOB_ENVS = 50  # simulators in one job; fixed, so that the logs do not depend on the number of workers


def complete(dataset: Dataset, workers: Workers, progress: Progress) -> None:
    with completing(dataset, workers, progress):
        pass


@contextmanager
def completing(dataset: Dataset, workers: Workers, progress: Progress) -> Iterator[Callable[[], None]]:
    """The logs exist on entry, and the oracles on exit. In between, the oracles have the workers to themselves:
    call what this yields every few seconds to keep them busy."""
    if not dataset.missing():
        progress.say(f"data: reusing {dataset.folder}")
        yield lambda: None
        return
    with ExitStack() as locked:
        try:
            locked.enter_context((lock := dataset.lock()).acquire(timeout=0))
        except Timeout:
            progress.say(f"data: waiting for another run that is collecting {dataset.folder}")
            locked.enter_context(lock.acquire())
        if "train" in dataset.missing() and (ready := dataset.ready_made("train")):
            _log(dataset, ready, workers, progress)
        elif "train" in dataset.missing():
            _Training(dataset, ["train"], {}, workers).finish(progress, "behaviour policies")
        if not (dataset.folder / MANIFEST).exists():
            write_json(dataset.folder / MANIFEST, dataset.manifest())
        oracles = _Training(dataset, dataset.missing(), _last_learner(dataset), workers)

        def tend() -> None:
            for name, state in workers.results(wait=False):
                oracles.take(name, state)
            if oracles.is_over:
                locked.close()

        yield tend
        if not oracles.is_over:
            oracles.finish(progress, "oracles")


def _log(dataset: Dataset, state: Tensors, workers: Workers, progress: Progress) -> None:
    job = dataset.job("train")
    count = len(job.env_tasks)
    groups = [range(first, min(first + JOB_ENVS, count)) for first in range(0, count, JOB_ENVS)]
    names = [[f"logs {envs.start} to {envs.stop - 1}, checkpoint {k}" for k in range(job.stages)] for envs in groups]
    with progress.stage("data", len(groups) * job.stages) as advance:
        shared, parts = (workers.share(job), workers.share(state)), {}
        for envs, row in zip(groups, names, strict=True):
            for stage, name in enumerate(row):
                workers.submit(name, roll_out, *shared, envs, stage)
        for name, part in workers.results():
            parts[name] = part
            advance(1)
        replay = {
            field: torch.cat([torch.cat([getattr(parts[name], field) for name in row], dim=1) for row in names])
            for field in Transitions._fields
        }
        _store(dataset, job, state | nested("replay", replay))


def _last_learner(dataset: Dataset) -> Tensors:
    """What an oracle that does not ship starts from."""
    if dataset.is_shipped and isinstance(last := dataset.checkpoints("train")[-1], ActorCritic):
        return nested("learner", SAC(last, dataset.config.collect.learner).state_dict())
    return {key: value for key, value in dataset.policies("train").items() if "checkpoint" not in key}


class _Training:
    """SAC on each named set of tasks, side by side. A ready-made oracle has one stage, in which it is scored."""

    def __init__(self, dataset: Dataset, names: Sequence[str], start: Tensors, workers: Workers) -> None:
        self.dataset, self.workers = dataset, workers
        # Where the behaviour policy needed only a part of its budget, the oracles get that part of theirs.
        share, jobs = float(start.get(BUDGET_SHARE, 1)), map(dataset.job, names)
        self.jobs = {job.name: replace(job, steps=round(share * job.steps)) for job in jobs}
        self.stages = dict.fromkeys(names, 0)
        for name, job in self.jobs.items():
            state = start
            if ready := dataset.ready_made(name):
                self.jobs[name] = replace(job, stages=1)
                workers.submit(name, _scored, job, ready)
                continue
            if (unfinished := _unfinished_path(dataset, name)).exists():
                state, metadata = read_tensors(unfinished, "collector", REMEDY)
                self.stages[name] = metadata["stage"]
            workers.submit(name, _advance, job, self.stages[name], state)

    @property
    def is_over(self) -> bool:
        return all(self.stages[name] == job.stages for name, job in self.jobs.items())

    def take(self, name: str, state: Tensors) -> None:
        stage = self.stages[name] = self.jobs[name].stages if BUDGET_SHARE in state else self.stages[name] + 1
        if stage < self.jobs[name].stages:
            self.workers.submit(name, _advance, self.jobs[name], stage, state)
            write_tensors(_unfinished_path(self.dataset, name), "collector", state, {"stage": stage})
        else:
            _store(self.dataset, self.jobs[name], state)

    def finish(self, progress: Progress, title: str) -> None:
        total = sum(job.stages * job.stage_length for job in self.jobs.values())
        done = sum(self.stages[name] * job.stage_length for name, job in self.jobs.items())
        with progress.stage(title, total, done) as advance:
            for name, state in self.workers.results():
                self.take(name, state)
                advance(self.jobs[name].stage_length)
                if BUDGET_SHARE in state:
                    progress.say(f"{title}: levelled off, and stopped after {state[BUDGET_SHARE]:.0%} of the steps")


def _advance(job: SacJob, stage: int, state: Tensors) -> Tensors:
    state = train_stage(job, stage, state)
    return state if job.name == "train" or stage + 1 < job.stages else _scored(job, state)


def _scored(job: SacJob, state: Tensors) -> Tensors:
    return nested("checkpoint", section("checkpoint", state)) | reference_returns(job, state)


def _store(dataset: Dataset, job: SacJob, state: Tensors) -> None:
    tasks = {"tasks": torch.from_numpy(job.tasks)}
    if replay := section("replay", state):
        # A task's simulators are neighbours, so flattening puts its rows together.
        rows = Transitions(**{name: column.flatten(0, 1) for name, column in replay.items()})
        observed = job.family.spaces[0].shape[0]
        rows = rows._replace(obs=rows.obs[:, :observed], next_obs=rows.next_obs[:, :observed])
        logs = Logs(rows, torch.arange(len(job.tasks) + 1) * (rows.size // len(job.tasks)))
        write_tensors(dataset.logs_path, "logs", logs.tensors())
    kept = {key: value for key, value in state.items() if not key.startswith("replay.")}
    write_tensors(dataset.policies_path(job.name), "policies", kept | tasks)
    _unfinished_path(dataset, job.name).unlink(missing_ok=True)


def _unfinished_path(dataset: Dataset, name: str) -> Path:
    return dataset.folder / f"unfinished-{dataset.policies_path(name).name}"
