"""What a task family is: its parameters, its splits and how a task becomes a Gymnasium environment."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import inf, tau
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

Intervals = Sequence[Sequence[float]]
Box = Mapping[str, Intervals]
Task = Mapping[str, np.ndarray]


class FamilyError(ValueError):
    """A family, or a range of its tasks, that cannot be used as given."""


@dataclass(frozen=True)
class Parameter:
    """One named group of numbers that differs between tasks."""

    size: int = 1
    scale: bool = False
    """A positive factor, drawn and compared on a log scale."""
    angle: bool = False
    """Radians from 0 to 2 pi, whose ends meet."""
    limits: tuple[float, float] = (-inf, inf)
    nominal: float | None = None
    """Its value in a task that does not name it. By default 1 for a factor, and else the training range's middle."""

    @property
    def bounds(self) -> tuple[float, float]:
        return (0, tau) if self.angle else self.limits

    def on_axis(self, values: np.ndarray) -> np.ndarray:
        return np.log(values) if self.scale else values


@dataclass(frozen=True)
class Split:
    """For each parameter, a union of closed intervals."""

    train: Box
    ood: Box | Sequence[Box] = field(default_factory=dict)
    """Where an OOD task's moved parameters lie; the others keep their training range.
    A list holds alternatives, each of which moves every parameter that it names."""
    move_all: bool = False
    """An OOD task moves every parameter named in `ood`, instead of one of them."""
    tied: bool = False
    """All numbers of a parameter share one draw."""
    further: Mapping[str, Box | Sequence[Box]] = field(default_factory=dict)
    """More test ranges by name, each written like `ood`."""

    @property
    def test_ranges(self) -> dict[str, list[Box]]:
        """The alternatives of `ood` and of each `ood_NAME`."""
        named = {"ood": self.ood} | {f"ood_{name}": ranges for name, ranges in self.further.items()}
        return {name: self._alternatives(ranges) for name, ranges in named.items() if ranges}

    def _alternatives(self, ranges: Box | Sequence[Box]) -> list[Box]:
        if not isinstance(ranges, Mapping):
            return list(ranges)
        return [ranges] if self.move_all else [{name: intervals} for name, intervals in ranges.items()]


def points(*values: float) -> list[tuple[float, float]]:
    return [(value, value) for value in values]


class Symmetry(NamedTuple):
    """Linear maps under which every task's dynamics stay the same. It says nothing of rewards."""

    obs: np.ndarray  # [obs, obs]
    action: np.ndarray  # [action, action]


class Family:
    """Subclass it, set `parameters`, `splits` and `episode_steps`, and write `make`."""

    summary: str = ""
    parameters: Mapping[str, Parameter]
    splits: Mapping[str, Split]
    episode_steps: int = 200

    alive_between: Mapping[int, tuple[float, float]] | None = None
    """Declared termination rule: an episode ends once an observation column leaves its open interval.
    Empty if episodes never end early; None to learn the rule from the logs."""

    memory: int = 0
    """Past steps that the collector's behaviour policies see, where one observation is too little to act well on."""

    obs_names: Sequence[str] = ()
    """The observation's columns, as reports name them."""

    released_columns: tuple[int, int] = (0, 0)
    """Extra observation columns (leading, trailing) in datasets made by UNICORN's released code."""

    def make(self, task: Task) -> gym.Env:
        """A fresh environment for one task. The caller applies the time limit."""
        raise FamilyError(f"{type(self).__name__} must define make(task)")

    def make_rendering(self, task: Task) -> gym.Env:
        """The same environment, with `render()` returning RGB frames."""
        raise FamilyError(f"{type(self).__name__} cannot be filmed: it does not define make_rendering")

    def expert(self, task: Task) -> Callable[[np.ndarray], ArrayLike]:
        """Optional: `act(obs)` for one episode in the task. It makes the logs, with noise, and is the oracle."""
        raise NotImplementedError

    def defines(self, method: str) -> bool:
        """Whether this family has its own form of an optional method."""
        return getattr(getattr(self, method), "__func__", None) is not getattr(Family, method)

    def posture_cost(self, obs: np.ndarray) -> np.ndarray:
        """[...] for obs [..., obs]: steers the collector's SAC away from a bad gait. No logged reward includes it."""
        return np.zeros(obs.shape[:-1], np.float32)

    def has_fallen(self, obs: np.ndarray) -> np.ndarray:
        """[...] for obs [..., obs]: sweeps count these falls. The learner never sees them."""
        return np.zeros(obs.shape[:-1], bool)

    def features(self, tasks: np.ndarray) -> np.ndarray:
        """What a behaviour policy is told of tasks [..., numbers]: logs of factors, and angles on the circle."""
        columns = []
        for parameter, values in zip(self.parameters.values(), self.unpack(tasks).values(), strict=True):
            columns += [np.cos(values), np.sin(values)] if parameter.angle else [parameter.on_axis(values)]
        return np.concatenate(columns, axis=-1)

    def symmetries(self) -> list[Symmetry]:
        return []

    def unpack(self, vector: np.ndarray) -> Task:
        """Tasks travel as flat vectors, in the order of `parameters`."""
        ends = np.cumsum([parameter.size for parameter in self.parameters.values()])
        return dict(zip(self.parameters, np.split(vector.copy(), ends[:-1], axis=-1), strict=True))

    @cached_property
    def spaces(self) -> tuple[gym.spaces.Box, gym.spaces.Box]:
        """The observation and action spaces, as flat boxes of float32."""
        name, ranges = type(self).__name__, next(iter(self.splits.values())).train
        env = self.make({key: np.full(p.size, float(ranges[key][0][0])) for key, p in self.parameters.items()})
        if not isinstance(env, gym.Env):
            raise FamilyError(f"{name}.make must return a gymnasium.Env, not {type(env).__name__}")
        with env:
            obs, action = flat_spaces(flattened(env))
        # What the family declares is first used after collection, which is a long wait for an error.
        if stray := [column for column in self.alive_between or {} if column not in range(obs.shape[0])]:
            raise FamilyError(f"{name}.alive_between names column {stray[0]}, but observations have {obs.shape[0]}")
        if isinstance(self.memory, bool) or self.memory not in range(101):
            raise FamilyError(f"{name}.memory must be a whole number from 0 to 100, not {self.memory!r}")
        if self.obs_names and len(self.obs_names) != obs.shape[0]:
            raise FamilyError(f"{name}.obs_names has {len(self.obs_names)} names, but observations {obs.shape[0]}")
        shapes = obs.shape * 2, action.shape * 2
        if any(tuple(map(np.shape, symmetry)) != shapes for symmetry in self.symmetries()):
            raise FamilyError(f"each of {name}.symmetries must be two matrices, of shapes {shapes[0]} and {shapes[1]}")
        return obs, action


def rendering(env: gym.Env) -> gym.Env:
    """For an environment that can draw itself whenever it is asked to."""
    env.render_mode = "rgb_array"
    return env


def flattened(env: gym.Env) -> gym.Env:
    """With `Dict` or `Tuple` observations as one vector."""
    space = getattr(env, "observation_space", None)
    is_nested = isinstance(space, gym.spaces.Dict | gym.spaces.Tuple)
    return gym.wrappers.FlattenObservation(env) if is_nested and _holds_numbers(space) else env


def _holds_numbers(space: object) -> bool:
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return all(map(_holds_numbers, space.values() if isinstance(space, gym.spaces.Dict) else space))
    if isinstance(space, gym.spaces.Box):
        return len(space.shape) <= (1 if space.dtype == np.uint8 else 2)
    return isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete | gym.spaces.MultiBinary)


def flat_spaces(env: gym.Env) -> tuple[gym.spaces.Box, gym.spaces.Box]:
    obs, action = getattr(env, "observation_space", None), getattr(env, "action_space", None)
    if not (isinstance(obs, gym.spaces.Box) and _holds_numbers(obs)):
        raise FamilyError(
            f"observations must be a Box of numbers or a Dict of those, not {obs}: images are not supported"
        )
    if not isinstance(action, gym.spaces.Box) or action.dtype.kind != "f":
        raise FamilyError(f"actions must be a Box of floats, not {action}: discrete actions are not supported")
    if not action.is_bounded():
        raise FamilyError(f"actions need finite bounds, which {action} lacks")
    # Rounded inwards, so that no action oversteps a bound of float64; unless no float32 lies between the two.
    low, high = (bound.ravel().astype(np.float32) for bound in (action.low, action.high))
    inner_low = np.where(low < action.low.ravel(), np.nextafter(low, np.float32(inf)), low)
    inner_high = np.where(high > action.high.ravel(), np.nextafter(high, np.float32(-inf)), high)
    fits = inner_low <= inner_high
    flat = gym.spaces.Box(np.where(fits, inner_low, low), np.where(fits, inner_high, high))
    return gym.spaces.Box(-inf, inf, (obs.low.size,)), flat
