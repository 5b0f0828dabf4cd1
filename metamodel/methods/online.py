"""A model-free agent that gathers its own context, in several tasks side by side."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..adapt.context import Observer, is_due
from ..data.buffer import EpisodeBuffer
from ..data.logs import Transitions
from ..errors import MetamodelError
from ..planners.checks import torch_defaults
from ..seeds import torch_rng
from .backbone import Backbone, Task


class OwnContextAgent(Observer):
    """With no model to be surprised, it never notices a change."""

    def __init__(self, backbone: Backbone, contexts: Sequence[Transitions], seed: int) -> None:
        self.backbone = backbone
        self.domain = backbone.domain
        self.device = backbone.domain.moving.device
        self.seed = seed
        self.domain.limit(self)
        self.buffers = [*map(EpisodeBuffer, contexts)]
        self.contexts = list(contexts)
        self.new_rows = [0] * len(contexts)
        self.inner, self.changes, self.seen, self.seen_at_reset = backbone.agent(contexts), list[int](), 0, 0
        is_csro = backbone.config.method == "csro" and not contexts[0].size
        self.random_steps = backbone.config.objective.random_steps if is_csro else 0

    @property
    @torch_defaults()
    def dynamics(self) -> Task:
        return Task(self.contexts[0], self.backbone.task_vectors(self.contexts[:1]))

    def record(self, step: Transitions, running: np.ndarray) -> None:
        for task in np.flatnonzero(running):
            self.buffers[task].append(rewarded(step.rows(slice(task, task + 1))))
            self.new_rows[task] += 1
        self.seen += 1
        due = [task for task, context in enumerate(self.contexts) if is_due(self.new_rows[task], context.size)]
        if due and self.seen >= self.random_steps:
            self._revise(due, episode_is_over=False)
        if isinstance(self.inner, Observer):
            self.inner.record(step, running)

    @torch_defaults()
    def reset(self) -> None:
        if self.seen > self.seen_at_reset:
            self.seen_at_reset = self.seen
            self._revise(range(len(self.contexts)), episode_is_over=True)
        self.inner.reset()

    def decide(self, obs: Tensor) -> Tensor:
        if self.seen >= self.random_steps:
            return self.inner.decide(obs)
        unit = torch.rand(len(obs), self.domain.action_size, generator=torch_rng(self.seed, self.seen))
        return self.domain.action.restore(2 * unit.to(self.device) - 1)

    def _revise(self, tasks: Sequence[int], episode_is_over: bool) -> None:
        for task in tasks:
            if episode_is_over:
                self.buffers[task].end_episode()
            self.contexts[task], self.new_rows[task] = self.buffers[task].latest(), 0
        if episode_is_over or not self.backbone.keeps_history:
            self.inner = self.backbone.agent(self.contexts)


def rewarded(rows: Transitions) -> Transitions:
    if rows.reward.isnan().any():
        raise MetamodelError("this run is model-free, and its agent cannot tell the task without rewards")
    return rows
