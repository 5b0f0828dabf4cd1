"""What the adapters have in common."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from gymnasium.spaces import Box
from numpy.typing import ArrayLike
from torch import Tensor

from ..errors import MetamodelError
from ..planners.checks import finite_copy, true_or_false, whole_number
from ..planners.dynamics import Dynamics, Step
from ..planners.trust import cautious_step

# Finite even when summed over a plan: if every plan scored -inf, a softmax over them would be NaN.
WORST_REWARD = -1e30


class BoundedDynamics(Dynamics, Protocol):
    """Other libraries also ask for sizes and bounds. The bounds' device is the model's."""

    @property
    def obs_size(self) -> int: ...

    @property
    def action_low(self) -> Tensor: ...

    @property
    def action_high(self) -> Tensor: ...


@contextmanager
def needs(library: str, command: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"this adapter needs {library} ({error}); install it with: {command}"
        raise ModuleNotFoundError(message, name=error.name) from error


def checked(dynamics: BoundedDynamics) -> BoundedDynamics:
    if absent := [name for name in ("step", "obs_size", "action_low", "action_high") if not hasattr(dynamics, name)]:
        raise MetamodelError(
            f"pass the dynamics that `condition` returns: a {type(dynamics).__name__} has no {absent[0]}"
        )
    return dynamics


Stepper = Callable[..., Step]


def stepper(dynamics: BoundedDynamics, trust: bool) -> Stepper:
    """The model's `step`, under the rule of trust if that is asked for."""
    plain = checked(dynamics).step
    return partial(_cautious, plain) if true_or_false("trust", trust) else plain


def _cautious(step: Stepper, obs: Tensor, action: Tensor, **options: Any) -> Step:
    return cautious_step(step(obs.clone(), action, **options), obs)  # a user's step may change what it is given


def rankable(reward: Tensor) -> Tensor:
    """A copy that is safe to rank plans by. Left as NaN, a broken plan wins in mbrl-lib and in TorchRL."""
    return reward.nan_to_num(WORST_REWARD, WORST_REWARD, WORST_REWARD)


def spaces(dynamics: BoundedDynamics, obs_size: int) -> tuple[Box, Box]:
    low, high = (bound.cpu().numpy() for bound in (dynamics.action_low, dynamics.action_high))
    return Box(-np.inf, np.inf, (obs_size,), np.float32), Box(low, high, dtype=np.float32)


def whole_state(dynamics: Any, obs: Tensor) -> Tensor:
    """A bare observation, given to a model of a longer state, is that of a system at rest."""
    layout = getattr(dynamics, "layout", None)
    is_bare = layout and not layout.is_plain and obs.numel() and obs.shape[-1:] == (layout.observed,)
    return dynamics.state(obs).to(obs) if is_bare else obs


def state_to_plan_from(dynamics: BoundedDynamics, obs: Tensor) -> Tensor:
    state = whole_state(dynamics, obs)
    if state.shape[-1:] != (dynamics.obs_size,):
        raise MetamodelError(f"obs must be [..., {dynamics.obs_size}], not {list(obs.shape)}")
    if state is not obs:
        advice = "follow its state with metamodel.adapters.states.next_state"
        warnings.warn(f"given no past steps, this model takes the system to be at rest; {advice}", stacklevel=2)
    return state


def as_starts(starts: ArrayLike | Tensor, dynamics: BoundedDynamics) -> tuple[np.ndarray, int]:
    """First states as [N, state], and how many of their columns were given. One alone may be a vector."""
    given = torch.atleast_2d(finite_copy("starts", starts))
    rows = whole_state(dynamics, given).numpy(force=True)
    if rows.shape[1:] != (dynamics.obs_size,) or not len(rows):
        raise MetamodelError(f"starts must be [N, {dynamics.obs_size}] with N at least 1, not {list(given.shape)}")
    return rows, given.shape[1]


class Episodes:
    """Imagined episodes side by side, in NumPy. When to restart one is left to the caller: libraries differ.

    They show as much of each state as `starts` has: all of it, or the observation alone.
    """

    def __init__(
        self,
        dynamics: BoundedDynamics,
        starts: ArrayLike | Tensor,
        max_steps: int,
        count: int,
        sample: bool,
        trust: bool,
    ) -> None:
        self.step, self.sample = stepper(dynamics, trust), sample
        self.max_steps, self.bounds = (
            whole_number("max_steps", max_steps, 1),
            (dynamics.action_low, dynamics.action_high),
        )
        count = whole_number("num_envs", count, 1)
        self.starts, self.shown = as_starts(starts, dynamics)
        self.spaces = spaces(dynamics, self.shown)
        self.obs = np.zeros((count, dynamics.obs_size), np.float32)
        self.steps = np.zeros(count, int)
        self.started = False

    def restart(self, rng: np.random.Generator, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Begin these episodes again, and return every episode's observation."""
        self.steps[rows], self.started = 0, True
        self.obs[rows] = rng.choice(self.starts, len(self.steps[rows]))
        return self.obs[:, : self.shown].copy()

    @torch.no_grad()
    def advance(self, action: ArrayLike, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        """Each episode's next observation, reward, terminated, truncated and uncertainty."""
        if not self.started:
            raise MetamodelError("call reset before step")
        low, high = self.bounds
        actions = finite_copy("actions", action).to(low.device)
        if actions.shape != (len(self.obs), len(low)):
            raise MetamodelError(f"actions must be [{len(self.obs)}, {len(low)}], not {list(actions.shape)}")
        options: dict[str, Any] = {}
        if self.sample:  # seeded from `rng`, so that the environment's one seed settles everything
            options = {"sample": True, "generator": torch.Generator(low.device).manual_seed(int(rng.integers(2**62)))}
        # Clipped as a simulator would: beyond the bounds the model has seen nothing.
        step = self.step(torch.tensor(self.obs, device=low.device), actions.clamp(low, high), **options)
        obs, reward, terminated, uncertainty = (part.cpu().numpy().copy() for part in step)
        self.obs[:] = obs
        self.steps += 1
        return self.obs[:, : self.shown].copy(), reward, terminated, self.steps >= self.max_steps, uncertainty
