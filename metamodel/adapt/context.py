"""A context: transitions of one task, as a caller gives them and as an agent collects them."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..data.arrays import as_transitions
from ..data.logs import Transitions
from ..errors import MetamodelError
from ..model.domain import Domain
from ..planners.checks import real_numbers, torch_defaults
from ..planners.policy import Agent

Column = ArrayLike | Tensor | None

KEPT_ROWS = 20_000  # of an agent's experience: the latest
FIRST_REVISION, LONGEST_WAIT = 4, 1000  # steps; between these, an estimate is due whenever its context has doubled


def is_due(new_rows: int, used_rows: int) -> bool:
    return new_rows >= min(max(FIRST_REVISION, used_rows), LONGEST_WAIT)


def checked_context(domain: Domain, *columns: Column) -> Transitions:
    """From obs, action, reward, next_obs and terminated. Rewards that are not given become NaN, and no columns at all
    make a context of no rows."""
    if all(column is None for column in columns):
        return no_context(domain)
    given = dict(zip(Transitions._fields, columns, strict=False))
    if absent := [name for name in ("obs", "action", "next_obs") if given[name] is None]:
        raise MetamodelError(f"the context lacks {' and '.join(absent)}; give obs, action and next_obs, or nothing")
    unrewarded = {"reward": np.zeros(real_numbers("obs", given["obs"]).shape[:1])} if given["reward"] is None else {}
    rows = as_transitions("the context", *(given | unrewarded).values())  # type: ignore[arg-type]
    for name, column, size in (("obs", rows.obs, domain.obs_size), ("action", rows.action, domain.action_size)):
        if column.shape[1] != size:
            raise MetamodelError(f"the context's {name} must be [T, {size}], not {list(column.shape)}")
    rows = rows._replace(reward=rows.reward + torch.nan) if unrewarded else rows
    return Transitions(*(column.to(domain.moving.device, copy=True) for column in rows))


def no_context(domain: Domain) -> Transitions:
    obs, action = (domain.moving.new_zeros(0, size) for size in (domain.obs_size, domain.action_size))
    return Transitions(obs, action, obs[:, 0], obs, obs[:, 0].bool(), obs[:, 0].bool())


class EpisodeBuffer:
    """The latest `KEPT_ROWS` steps. Its memory is taken once, so that no step waits for more."""

    def __init__(self, first: Transitions) -> None:
        self._store = Transitions(*(column.new_empty(2 * KEPT_ROWS, *column.shape[1:]) for column in first))
        self._start = self._end = 0
        self.append(first.rows(slice(-KEPT_ROWS, None)))

    @property
    def size(self) -> int:
        return self._end - self._start

    def latest(self, count: int = KEPT_ROWS) -> Transitions:
        """A copy."""
        return Transitions.join([self._store.rows(slice(max(self._start, self._end - count), self._end))])

    def append(self, rows: Transitions) -> None:
        if self._end + rows.size > self._store.size:
            rows, self._start, self._end = Transitions.join([self.latest(), rows]), 0, 0
        for column, new in zip(self._store, rows, strict=True):
            column[self._end : self._end + rows.size] = new
        self._end += rows.size
        self.keep(KEPT_ROWS)

    def keep(self, count: int) -> None:
        self._start = max(self._start, self._end - count)

    def end_episode(self) -> None:
        last = slice(max(self._start, self._end - 1), self._end)
        self._store.truncated[last] = ~self._store.terminated[last]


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
