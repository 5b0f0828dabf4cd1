"""Faults of motors and sensors, as wrappers of any Gymnasium environment."""

from collections import deque
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from .family import FamilyError

Gains = Mapping[int, float] | ArrayLike
NOISE_STREAM = 1  # keeps a sensor's noise apart from what the environment draws from the same seed


class MotorFault(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """The environment is sent `action @ motor_map`, clipped to its bounds, from step `start` of each episode.

    `gains` is {motor: gain}, a gain for each motor, or the whole map. 0 is a dead motor, and -1 a reversed one.
    """

    def __init__(self, env: gym.Env, gains: Gains, start: int = 0) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, gains=gains, start=start)
        gym.Wrapper.__init__(self, env)
        self.space = _box(env.action_space, "a motor fault", "actions")
        self.motor_map, self.start, self.steps = motor_map(gains, self.space.low.size), start, 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        self.steps = 0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        self.steps += 1
        if self.steps > self.start:
            action = (np.ravel(action) @ self.motor_map).reshape(self.space.shape)
            action = action.clip(self.space.low, self.space.high).astype(self.space.dtype)
        return self.env.step(action)


class Delay(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Commands take effect `steps` steps late. Until the first does, the environment is sent the resting command."""

    def __init__(self, env: gym.Env, steps: int) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, steps=steps)
        gym.Wrapper.__init__(self, env)
        if not _is_whole(steps) or steps < 0:
            raise FamilyError(f"a delay is a whole number of steps, 0 or more, not {steps!r}")
        self.space, self.steps = _box(env.action_space, "a delay", "actions"), steps
        self.waiting: deque[np.ndarray] = deque()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        self.waiting = deque(resting_command(self.space) for _ in range(self.steps))
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        self.waiting.append(np.array(action))  # a copy, since the caller may reuse its array
        return self.env.step(self.waiting.popleft())


class _SensorFault(gym.ObservationWrapper):
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        obs, info = split_reset(self.env.reset(seed=seed, options=options))
        return self.observation(obs), info


class HiddenColumns(_SensorFault, gym.utils.RecordConstructorArgs):
    """The observation is flattened, and lacks the numbered `columns`."""

    def __init__(self, env: gym.Env, columns: Iterable[int]) -> None:
        columns = listed(columns)
        gym.utils.RecordConstructorArgs.__init__(self, columns=columns)
        gym.ObservationWrapper.__init__(self, env)
        space: Any = _box(env.observation_space, "hiding columns", "observations")
        self.shown = shown_columns(columns, space.low.size)
        low, high = space.low.ravel()[self.shown], space.high.ravel()[self.shown]
        self.observation_space = gym.spaces.Box(low, high, dtype=space.dtype)

    def observation(self, observation: Any) -> np.ndarray:
        return np.ravel(observation)[self.shown]


class SensorNoise(_SensorFault, gym.utils.RecordConstructorArgs):
    """Adds Gaussian noise to each observation. `std` is one number, or one for each column. `reset` seeds it."""

    def __init__(self, env: gym.Env, std: ArrayLike) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, std=std)
        gym.ObservationWrapper.__init__(self, env)
        space = _box(env.observation_space, "sensor noise", "observations")
        self.std = noise_levels(std, space.low.size).reshape(space.shape)
        self.rng = np.random.default_rng()
        self.dtype: Any = np.result_type(space.dtype, np.float32)
        low = np.where(self.std > 0, -np.inf, space.low).astype(self.dtype)
        high = np.where(self.std > 0, np.inf, space.high).astype(self.dtype)
        self.observation_space = gym.spaces.Box(low, high, dtype=self.dtype)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        if seed is not None:
            self.rng = np.random.default_rng([seed, NOISE_STREAM])
        return super().reset(seed=seed, options=options)

    def observation(self, observation: Any) -> np.ndarray:
        clean = np.asarray(observation).reshape(self.std.shape)
        return self.rng.normal(clean, self.std).astype(self.dtype)


def split_reset(given: Any) -> tuple[Any, Any]:
    """(obs, info) from a `reset` that may return the observation alone."""
    has_info = isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[1], Mapping | None)
    return (given[0], given[1]) if has_info else (given, {})


def resting_command(space: gym.spaces.Box) -> np.ndarray:
    return np.zeros_like(space.low).clip(space.low, space.high)


def motor_map(gains: Gains, motors: int) -> np.ndarray:
    if isinstance(gains, Mapping):
        if stray := [motor for motor in gains if motor not in range(motors)]:
            raise FamilyError(f"there is no motor {stray[0]!r}: they are numbered 0 to {motors - 1}")
        gains = [gains.get(motor, 1) for motor in range(motors)]
    given = np.asarray(gains)
    if not _is_finite(given) or given.shape not in ((motors,), (motors, motors)):
        raise FamilyError(f"gains must be {motors} finite numbers, or a matrix of {motors} x {motors}, not {gains!r}")
    return np.diag(given) if given.ndim == 1 else given.copy()


def listed(columns: Any) -> list:
    """One column may be given bare."""
    return list(columns) if isinstance(columns, Iterable) and not isinstance(columns, str) else [columns]


def shown_columns(hidden: list[int], size: int) -> list[int]:
    if stray := [column for column in hidden if not _is_whole(column) or column not in range(size)]:
        raise FamilyError(f"there is no column {stray[0]!r}: they are numbered 0 to {size - 1}")
    if len(set(hidden)) == size:
        raise FamilyError("at least one column must stay in the observation")
    return [column for column in range(size) if column not in hidden]


def noise_levels(std: ArrayLike, size: int) -> np.ndarray:
    given = np.ravel(std)
    if not _is_finite(given) or given.size not in (1, size) or (given < 0).any():
        raise FamilyError(f"std must be a finite number that is 0 or more, or {size} of those, not {std!r}")
    return np.broadcast_to(given, size).astype(float)


def _box(space: gym.Space, fault: str, of: str) -> gym.spaces.Box:
    if not isinstance(space, gym.spaces.Box):
        raise FamilyError(f"{fault} needs a Box of {of}, not {space}")
    return space


def _is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_finite(array: np.ndarray) -> bool:
    return array.dtype.kind in "iuf" and bool(np.isfinite(array).all())
