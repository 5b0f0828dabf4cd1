"""Agents that are shown their own steps."""

from collections.abc import Sequence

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

Column = ArrayLike | Tensor | None

FIRST_REVISION, LONGEST_WAIT = 4, 1000  # steps; between these, a revision comes whenever the context has doubled
KEPT_ROWS = 20_000  # the latest


def checked_context(
    domain: Domain, obs: Column, action: Column, reward: Column, next_obs: Column, terminated: Column
) -> Transitions:
    """Rewards that are not given become NaN."""
    zeros = np.zeros(real_numbers("obs", obs).shape[:1])
    columns = obs, action, zeros if reward is None else reward, next_obs, terminated
    rows = as_transitions("the context", *columns)  # type: ignore[arg-type]
    for name, column, size in (("obs", rows.obs, domain.obs_size), ("action", rows.action, domain.action_size)):
        if column.shape[1] != size:
            raise MetamodelError(f"the context's {name} must be [T, {size}], not {list(column.shape)}")
    rows = rows._replace(reward=rows.reward + torch.nan) if reward is None else rows
    return Transitions(*(column.to(domain.moving.device, copy=True) for column in rows))


def optional_context(domain: Domain, *columns: Column) -> Transitions:
    """No columns at all make a context of no rows."""
    if all(column is None for column in columns):
        return no_context(domain)
    given = dict(zip(Transitions._fields, columns, strict=False))
    if absent := [name for name in ("obs", "action", "next_obs") if given[name] is None]:
        raise MetamodelError(f"the context lacks {' and '.join(absent)}; give obs, action and next_obs, or nothing")
    return checked_context(domain, *columns)


def no_context(domain: Domain) -> Transitions:
    obs, action = (domain.moving.new_zeros(0, size) for size in (domain.obs_size, domain.action_size))
    return Transitions(obs, action, obs[:, 0], obs, obs[:, 0].bool(), obs[:, 0].bool())


class Observer(Agent):
    """Call `observe` after each step."""

    domain: Domain

    @torch_defaults()
    def observe(
        self, obs: ArrayLike, action: ArrayLike, reward: float | None, next_obs: ArrayLike, terminated: bool = False
    ) -> None:
        given = zip(Transitions._fields, (obs, action, reward, next_obs, terminated), strict=False)
        columns = (None if x is None and name == "reward" else real_numbers(name, x)[None] for name, x in given)
        step = checked_context(self.domain, *columns)
        self.record(step._replace(truncated=torch.zeros_like(step.truncated)), np.ones(1, bool))

    def record(self, step: Transitions, running: np.ndarray) -> None:
        """One row a task, real where `running`."""
        raise NotImplementedError


class GrowingContext:
    def __init__(self, first: Transitions) -> None:
        self.settled, self.new = first, list[Transitions]()

    @property
    def is_due(self) -> bool:
        return len(self.new) >= min(max(FIRST_REVISION, self.settled.size), LONGEST_WAIT)

    def so_far(self) -> Transitions:
        return Transitions.join([self.settled, *self.new]).rows(slice(-KEPT_ROWS, None))

    def settle(self, ends_episode: bool) -> None:
        self.settled, self.new = self.so_far(), []
        if ends_episode:
            self.settled.truncated[-1:] = ~self.settled.terminated[-1:]


class OnlineAgent(Observer):
    """It adds what it observes to each task's context, and revises the agent that it acts through."""

    inner: Agent

    def __init__(self, config: Config, domain: Domain, contexts: Sequence[Transitions], seed: int) -> None:
        self.domain, self.device, self.seed = domain, domain.moving.device, seed
        domain.limit(self)
        self.contexts, self.changes = [GrowingContext(context) for context in contexts], list[int]()
        self.seen = self.seen_at_reset = 0
        self.random_steps = config.objective.random_steps if config.method == "csro" and not contexts[0].size else 0

    def revise(self, tasks: Sequence[int], episode_is_over: bool) -> None:
        """The contexts of these tasks have just been settled."""
        raise NotImplementedError

    def record(self, step: Transitions, running: np.ndarray) -> None:
        for task in np.flatnonzero(running):
            self.contexts[task].new.append(step.rows(slice(task, task + 1)))
        self.seen += 1
        if self.seen >= self.random_steps:
            self._revise([task for task, context in enumerate(self.contexts) if context.is_due], episode_is_over=False)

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
            self.contexts[task].settle(episode_is_over)
        if tasks:
            self.revise(tasks, episode_is_over)
