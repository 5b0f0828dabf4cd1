"""All that is learned from the logs: in this process, or in shifts on a cluster's workers."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from ..adapt.choice import RADII
from ..adapt.recent import remembering
from ..collect.simulators import Simulators, action_bounds, returns
from ..config import Config
from ..data.history import Layout
from ..data.logs import Logs
from ..envs import Family
from ..methods.backbone import Backbone
from ..methods.registry import find_objective
from ..model.task import TaskSpace
from ..model.world import WorldModel
from ..planners.policy import Policy
from ..progress import Progress
from ..storage import Tensors
from ..workers import Workers
from .model import domain_of, learn_model
from .model_free import learn_backbone, learn_encoder
from .policy import Candidates, Watch, learn_policy
from .rounds import Checkpoint, History, Journal, diverged
from .stages import DEPENDS_ON, planned_updates, trains_jointly

SHIFT_SECONDS = 30.0  # about as much work as a lost worker costs


class Parts(NamedTuple):
    world: WorldModel
    space: TaskSpace
    policies: Candidates
    judged: tuple[WorldModel, TaskSpace] | None = None
    """The model as it was before it learned from the held-out logs."""


Learned = Parts | Backbone


@dataclass(frozen=True)
class TrainingData:
    logs: Logs
    family: Family | None
    watched_tasks: np.ndarray | None
    """The first few training tasks, in which the policy's learning curve is measured."""
    start: WorldModel | None = None
    """The model to go on from."""
    kept: Logs | None = None
    """If some of `logs` are held out: the others, from which it learns first."""


def learn(run: Journal, data: TrainingData, device: torch.device) -> Learned:
    config, encoder, first = run.config, None, data.kept or data.logs
    if not trains_jointly(config) and not data.start:
        domain, logs = domain_of(config, first, data.family).to(device), first.to(device)
        if objective := find_objective(config.method):
            encoder = learn_encoder(run, objective, domain, logs)
        if config.model_free:
            return learn_backbone(run, domain, encoder, logs).cpu()
        if "actor-critic" in planned_updates(config):  # for the sake of the encoder, which learns with it
            learn_backbone(run, domain, encoder, logs)
    world, space = learn_model(run, first, data.family, device, encoder, data.start)
    judged = (world.cpu(), space.cpu()) if data.kept else None
    if judged:
        world, space = learn_model(run, data.logs, data.family, device, start=world, stage="all-tasks")
    radius = config.imagination.radius
    radii = [radius] if radius != "auto" else RADII if data.family else [RADII[len(RADII) // 2]]
    policies = learn_policy(run, world, space, data.logs, radii, _watcher(data))
    torch.nn.ModuleList([world, space, policies.clone, *policies.by_radius.values()]).cpu()
    return Parts(world, space, policies, judged)


def learn_on_workers(run: Journal, data: TrainingData, workers: Workers) -> Learned:
    """Each shift resumes from the last one's checkpoints, which the driver keeps, so the result is `learn`'s."""
    shared, checkpoints = workers.share(data), {stage: run.restore(stage) for stage in DEPENDS_ON}
    learned, total = None, sum(planned_updates(run.config).values())
    with run.progress.stage("learning on the cluster", total, _updates(checkpoints)) as advance:
        while learned is None:
            workers.submit("learning", _work_a_shift, run.config, shared, checkpoints, SHIFT_SECONDS)
            saved, metrics, learned = dict(workers.results())["learning"]
            for stage, checkpoint in saved.items():
                run.save(stage, *checkpoint)
            for stage, history in metrics.items():
                run.set_metrics(stage, history)
            before, checkpoints = _updates(checkpoints), checkpoints | saved
            advance(_updates(checkpoints) - before)
    return learned


class _ShiftOverError(Exception):
    pass


class _Shift:
    """A journal in a worker's memory, which stops the work at the first checkpoint after its time is up."""

    def __init__(self, config: Config, earlier: Mapping[str, Checkpoint], seconds: float) -> None:
        self.config, self.progress, self.earlier = config, Progress(quiet=True), earlier
        self.end = time.monotonic() + seconds
        self.saved: dict[str, Checkpoint] = {}
        self.metrics: dict[str, History] = {}

    def save(self, stage: str, tensors: Tensors, metadata: Mapping[str, Any]) -> None:
        self.saved[stage] = tensors, dict(metadata)
        if time.monotonic() >= self.end:
            raise _ShiftOverError

    def restore(self, stage: str) -> Checkpoint:
        return self.earlier[stage]

    def set_metrics(self, stage: str, history: History) -> None:
        self.metrics[stage] = history


def _work_a_shift(
    config: Config, data: TrainingData, earlier: Mapping[str, Checkpoint], seconds: float
) -> tuple[dict[str, Checkpoint], dict[str, History], Learned | None]:
    shift, threads = _Shift(config, earlier, seconds), torch.get_num_threads()
    torch.set_num_threads(config.threads)
    try:
        return shift.saved, shift.metrics, learn(shift, data, torch.device("cpu"))
    except _ShiftOverError:
        return shift.saved, shift.metrics, None
    finally:
        torch.set_num_threads(threads)


def _updates(checkpoints: Mapping[str, Checkpoint]) -> int:
    return sum(metadata["history"][-1]["step"] for _, metadata in checkpoints.values() if "history" in metadata)


def _watcher(data: TrainingData) -> Watch | None:
    if data.family is None or data.watched_tasks is None:
        return None
    simulators = Simulators(data.family, data.watched_tasks)

    def watch(policy: Policy) -> float:
        agent = remembering(policy, Layout.of(data.logs), *action_bounds(simulators.family))

        def act(_: torch.Tensor) -> torch.Tensor:
            action = agent.decide(torch.from_numpy(simulators.obs).to(policy.device)).cpu()
            if not action.isfinite().all():  # or the environment would be blamed
                raise diverged("imagination")
            return action

        return returns(simulators.episodes(act, range(len(policy.tasks)))).mean().item()

    return watch
