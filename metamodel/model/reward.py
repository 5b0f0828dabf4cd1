"""What an agent aims for, and what it knows of the steps ahead."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.history import Layout
from ..data.logs import Transitions
from ..errors import MetamodelError
from ..planners.limits import Limits

Reward = Callable[..., Tensor]  # (obs, action, next_obs), each [..., dim], and any `EXTRAS` that it names -> [...]
EXTRAS = ("goal", "last_action", "exogenous")


class Outlook(NamedTuple):
    """From now on. The last row of a goal or a forecast is held."""

    goal: Tensor | None = None  # [steps, tasks or 1, goal]; the first is for the outcome of this step
    exogenous: Tensor | None = None  # [steps, ..., exogenous]; the first is now
    last_action: Tensor | None = None
    disturbance: Tensor | None = None  # [observed] the model's present error, which is taken to last


class Fingerprint(NamedTuple):
    """A reward's values on some logged rows, by which a change inside the function shows."""

    sample: Tensor
    goal: Tensor | None  # that they were taken under


class OwnReward:
    """The user's function, given tensors of its own. A few logged rows show its faults before any learning.

    One that cannot be differentiated, as through NumPy, is given plain values. The critic then carries its slope.
    """

    def __init__(self, function: Reward, layout: Layout, logged: Transitions) -> None:
        self.function, self.layout, (self.extras, needed) = function, layout, _extras(function)
        self.needs_goal = self.has_goal = "goal" in needed  # one with a default has a goal once it is given one
        self.has_gradient = False
        self.rows = logged.rows(torch.linspace(0, logged.size - 1, 2 * 3 * 7).long().view(2, 3, 7))
        if "exogenous" in needed and not layout.exogenous:
            raise MetamodelError("reward names `exogenous`, and this model was trained without exogenous inputs")
        if not self.has_goal:  # or its width is not known yet
            self.check(None)

    def check(self, goal: Tensor | None) -> None:
        """Before its first use, and before the first under a goal."""
        try:
            self.sample(goal)
        except MetamodelError:
            raise
        except (TypeError, IndexError, RuntimeError, AttributeError, ValueError) as error:
            advice = "reward must be a function of three tensors [..., dim]: obs, action and next_obs"
            given = "" if goal is None else f", and here of a goal [..., {len(goal)}]"
            raise MetamodelError(f"{advice}{given} ({error})") from error
        if goal is not None and len(goal) > 1 and self._broadcasts(goal):
            raise MetamodelError(
                f"the reward takes a goal of any width, so it would blend these {len(goal)} numbers into one goal; "
                "give a preview as [steps, 1]"
            )
        with torch.enable_grad(), suppress(RuntimeError):
            leaves = [x.clone().requires_grad_() for x in (self.rows.obs, self.rows.action, self.rows.next_obs)]
            value = self._value(leaves[0], leaves[1], leaves[2], goal, leaves[1])
            torch.autograd.grad(value.sum(), leaves, allow_unused=True)
            self.has_gradient = True
        self.has_goal = goal is not None

    def fingerprint(self, goals: Tensor | None) -> Fingerprint:
        goal = None if goals is None else goals[0]
        return Fingerprint(self.sample(goal), goal)

    def matches(self, earlier: Fingerprint | None) -> bool:
        if earlier is None or (self.has_goal and earlier.goal is None):
            return False
        return torch.allclose(self.sample(earlier.goal), earlier.sample, rtol=1e-4, atol=0)

    def sample(self, goal: Tensor | None) -> Tensor:
        return self(self.rows.obs, self.rows.action, self.rows.next_obs, goal, self.rows.action.roll(1, 0))

    def __call__(self, obs: Tensor, action: Tensor, next_obs: Tensor, goal: Tensor | None, last: Tensor) -> Tensor:
        """Of states, whose observations alone it is shown."""
        with torch.set_grad_enabled(self.has_gradient and torch.is_grad_enabled()):
            value = self._value(obs, action, next_obs, goal, last)
        if not isinstance(value, Tensor) or value.shape != obs.shape[:-1] or value.is_complex():
            got = f"of shape {[*value.shape]}" if isinstance(value, Tensor) else type(value).__name__
            shape = [*obs.shape[:-1], self.layout.observed]
            raise MetamodelError(f"for obs {shape}, reward must return a tensor {shape[:-1]}, not {got}")
        if not value.isfinite().all():
            raise MetamodelError("reward returned a NaN or an infinity; it is also given states beyond the logs")
        return value.to(obs)

    def _broadcasts(self, goal: Tensor) -> bool:
        """Whether one more entry would count like the others."""
        wider = torch.cat([goal, 2 * goal[:1].abs() + 1])
        try:
            last, first, repeated = map(self.sample, (wider, wider.roll(1), torch.cat([goal, goal[:1]])))
            return torch.allclose(first, last) and not torch.equal(last, repeated)
        except Exception:  # the user's function may refuse another width in any way
            return False

    def _value(self, obs: Tensor, action: Tensor, next_obs: Tensor, goal: Tensor | None, last: Tensor) -> Tensor:
        if self.needs_goal and goal is None:
            raise MetamodelError("the reward names a goal, and none has been given: pass goal= to `act`")
        observed, present = self.layout.observed, self.layout.present
        offered = {
            "goal": goal,
            "last_action": last,
            "exogenous": obs[..., observed:present] if self.layout.exogenous else None,
        }
        named = {
            name: x.expand(*obs.shape[:-1], -1).clone()
            for name, x in offered.items()
            if name in self.extras and x is not None
        }
        return self.function(obs[..., :observed].clone(), action.clone(), next_obs[..., :observed].clone(), **named)


class Objective(NamedTuple):
    reward: OwnReward | None = None
    """In place of the learned one."""
    limits: Limits | None = None
    bounds: tuple[Tensor, Tensor] | None = None
    """Of the actions, in place of the logs'."""
    ranges: tuple[tuple[str | int, tuple[float | None, float | None]], ...] = ()
    """As those two were asked for."""

    @property
    def is_plain(self) -> bool:
        """Whether it asks for no more than the offline policies have learned."""
        return not (self.reward or self.limits)

    @property
    def has_goal(self) -> bool:
        return bool(self.reward and self.reward.has_goal)


def held(rows: Tensor, first: int, count: int) -> Tensor:
    """`count` of these rows from `first` on, with the last one repeated."""
    return rows[torch.arange(first, first + count, device=rows.device).clamp(max=len(rows) - 1)]


def _extras(function: Reward) -> tuple[set[str], set[str]]:
    """Those that it names after its first three arguments; and of those, the ones with no default."""
    if not callable(function):
        raise MetamodelError("reward must be a function of three tensors [..., dim]: obs, action and next_obs")
    try:
        parameters = list(inspect.signature(getattr(function, "forward", function)).parameters.values())
    except ValueError:  # a built-in function
        parameters = []
    named = [each for each in parameters[3:] if each.name in EXTRAS]
    return {each.name for each in named}, {each.name for each in named if each.default is each.empty}
