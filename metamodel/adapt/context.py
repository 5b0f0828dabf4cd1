"""A context: transitions of one task, as a caller gives them and as an agent collects them."""

from operator import length_hint

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..data.arrays import as_transitions
from ..data.glitches import without_glitches
from ..data.history import Layout
from ..data.logs import Transitions
from ..errors import MetamodelError
from ..model.domain import Domain
from ..planners.checks import real_numbers, torch_defaults
from ..planners.policy import Agent

Column = ArrayLike | Tensor | None

MOST_ROWS, MOST_NUMBERS = 1_000_000, 50_000_000  # of a context, and of its states
FIRST_REVISION, LONGEST_WAIT = 4, 1000  # steps; between these, a refit is due whenever its context has doubled


def is_due(new_rows: int, used_rows: int) -> bool:
    return new_rows >= min(max(FIRST_REVISION, used_rows), LONGEST_WAIT)


def checked_context(domain: Domain, *columns: Column, exogenous: Column = None) -> Transitions:
    """States, from obs, action, reward, next_obs and terminated in time order. No columns at all make no rows."""
    if all(column is None for column in (*columns, exogenous)):
        return no_context(domain)
    most = min(MOST_ROWS, MOST_NUMBERS // domain.obs_size)
    if (count := max(map(length_hint, columns))) > most:
        raise MetamodelError(f"a context for this model can have at most {most:,} rows, not {count:,}: give the latest")
    layout, rows = domain.layout, checked_readings(domain, *columns, exogenous=exogenous)
    rows = without_glitches("the context", rows)
    if layout.history:
        layout.check_long_enough("the context", rows, layout.least_known)
    return layout.states(rows)


def checked_readings(domain: Domain, *columns: Column, exogenous: Column = None) -> Transitions:
    """Rewards that are not given become NaN."""
    layout = domain.layout
    check_exogenous(layout, exogenous)
    given = dict(zip(Transitions._fields, columns, strict=False))
    if absent := [name for name in ("obs", "action", "next_obs") if given[name] is None]:
        raise MetamodelError(f"the context lacks {' and '.join(absent)}; give obs, action and next_obs, or nothing")
    unrewarded = {"reward": np.zeros(real_numbers("obs", given["obs"]).shape[:1])} if given["reward"] is None else {}
    rows = as_transitions("the context", **given | unrewarded, exogenous=exogenous)  # type: ignore[arg-type]
    extra = 0 if exogenous is None else real_numbers("exogenous", exogenous).size // rows.size
    widths = {"obs": rows.obs.shape[1] - extra, "action": rows.action.shape[1], "exogenous": extra}
    for (name, width), size in zip(widths.items(), layout, strict=False):
        if width != size:
            raise MetamodelError(f"the context's {name} must be [T, {size}], not {[rows.size, width]}")
    rows = rows._replace(reward=rows.reward + torch.nan) if unrewarded else rows
    return Transitions(*(column.to(domain.moving.device, copy=True) for column in rows))


def check_exogenous(layout: Layout, given: object) -> None:
    if layout.exogenous and given is None:
        raise MetamodelError(
            f"this model has exogenous inputs ({layout.exogenous}), and none were given: pass exogenous="
        )
    if given is not None and not layout.exogenous:
        raise MetamodelError("exogenous was given, and this model was trained without exogenous inputs")


def no_context(domain: Domain) -> Transitions:
    obs, action = (domain.moving.new_zeros(0, size) for size in (domain.obs_size, domain.action_size))
    return Transitions(obs, action, obs[:, 0], obs, obs[:, 0].bool(), obs[:, 0].bool())


class Observer(Agent):
    """Call `observe` after each step."""

    domain: Domain

    @torch_defaults()
    def observe(
        self,
        obs: ArrayLike,
        action: ArrayLike,
        reward: float | None,
        next_obs: ArrayLike,
        terminated: bool = False,
        exogenous: ArrayLike | None = None,
    ) -> None:
        """`action` is what was really applied. The `exogenous` inputs beside `obs` are by default those of `act`."""
        given = zip(Transitions._fields, (obs, action, reward, next_obs, terminated), strict=False)
        columns = (None if x is None and name == "reward" else real_numbers(name, x)[None] for name, x in given)
        inputs = self.last_exogenous() if exogenous is None else np.atleast_2d(real_numbers("exogenous", exogenous))[:1]
        step = checked_readings(self.domain, *columns, exogenous=inputs)
        self.record(step._replace(truncated=torch.zeros_like(step.truncated)), np.ones(1, bool))

    def last_exogenous(self) -> Tensor | None:
        """[1, k] if `act` has just been given some."""
        return None

    def record(self, step: Transitions, running: np.ndarray) -> None:
        """One row a task, real where `running`."""
        raise NotImplementedError
