"""Agents that are shown their own steps."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..config import Config
from ..data.arrays import as_transitions
from ..data.logs import Transitions
from ..errors import MetamodelError
from ..model.domain import Domain
from ..planners.checks import real_numbers, torch_defaults
from ..planners.policy import Agent
from ..seeds import torch_rng

FIRST_REVISION = 4  # steps; after that, whenever the context has doubled


def checked_context(domain: Domain, *columns: ArrayLike | Tensor | None) -> Transitions:
    rows = as_transitions("the context", *columns)  # type: ignore[arg-type]
    for name, column, size in (("obs", rows.obs, domain.obs_size), ("action", rows.action, domain.action_size)):
        if column.shape[1] != size:
            raise MetamodelError(f"the context's {name} must be [T, {size}], not {list(column.shape)}")
    return Transitions(*(column.to(domain.moving.device, copy=True) for column in rows))


def optional_context(domain: Domain, *columns: ArrayLike | Tensor | None) -> Transitions:
    """No columns at all make a context of no rows."""
    if all(column is None for column in columns):
        return no_context(domain)
    if absent := [name for name, column in zip(Transitions._fields[:4], columns, strict=False) if column is None]:
        raise MetamodelError(f"the context lacks {' and '.join(absent)}; give all four arrays, or none")
    return checked_context(domain, *columns)


def no_context(domain: Domain) -> Transitions:
    obs, action = (domain.moving.new_zeros(0, size) for size in (domain.obs_size, domain.action_size))
    return Transitions(obs, action, obs[:, 0], obs, obs[:, 0].bool(), obs[:, 0].bool())


class Observer(Agent):
    """Call `observe` after each step."""

    domain: Domain

    @torch_defaults()
    def observe(
        self, obs: ArrayLike, action: ArrayLike, reward: float, next_obs: ArrayLike, terminated: bool = False
    ) -> None:
        given = obs, action, reward, next_obs, terminated
        columns = (real_numbers(name, x)[None] for name, x in zip(Transitions._fields, given, strict=False))
        step = checked_context(self.domain, *columns)
        self.record(step._replace(truncated=torch.zeros_like(step.truncated)), np.ones(1, bool))

    def record(self, step: Transitions, running: np.ndarray) -> None:
        """One row a task, real where `running`."""
        raise NotImplementedError


class OnlineAgent(Observer):
    """Given no context, it gathers its own, and revises the agent that it acts through."""

    inner: Agent

    def __init__(self, config: Config, domain: Domain, tasks: int, seed: int) -> None:
        self.domain, self.device, self.seed = domain, domain.moving.device, seed
        domain.limit(self)
        self.steps: list[list[Transitions]] = [[] for _ in range(tasks)]
        self.seen = self.seen_at_reset = 0
        self.random_steps = config.objective.random_steps if config.method == "csro" else 0
        self.next_revision = self.random_steps or FIRST_REVISION

    def revise(self, contexts: list[Transitions], episode_is_over: bool) -> None:
        raise NotImplementedError

    def record(self, step: Transitions, running: np.ndarray) -> None:
        for task in np.flatnonzero(running):
            self.steps[task].append(step.rows(slice(task, task + 1)))
        self.seen += 1
        if self.seen >= self.next_revision:
            self._revise(episode_is_over=False)

    @torch_defaults()
    def reset(self) -> None:
        if self.seen > self.seen_at_reset:
            self.seen_at_reset = self.seen
            self._revise(episode_is_over=True)
        self.inner.reset()

    def decide(self, obs: Tensor) -> Tensor:
        if self.seen >= self.random_steps:
            return self.inner.decide(obs)
        unit = torch.rand(len(obs), self.domain.action_size, generator=torch_rng(self.seed, self.seen))
        return self.domain.action.restore(2 * unit.to(self.device) - 1)

    def _revise(self, episode_is_over: bool) -> None:
        contexts = [Transitions.join(steps) for steps in self.steps]
        for context in contexts if episode_is_over else ():
            context.truncated[-1] = ~context.terminated[-1]
        self.steps, self.next_revision = [[context] for context in contexts], 2 * self.seen
        self.revise(contexts, episode_is_over)
