"""Motor faults, for any environment or family."""

from collections.abc import Mapping
from copy import copy
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from .family import Family, FamilyError

Gains = Mapping[int, float] | ArrayLike


class MotorFault(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """The environment is sent `action @ motor_map`, clipped to its bounds, from step `start` of each episode.

    `gains` is {motor: gain}, a gain for each motor, or the whole map. 0 is a dead motor, and -1 a reversed one.
    """

    def __init__(self, env: gym.Env, gains: Gains, start: int = 0) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, gains=gains, start=start)
        gym.Wrapper.__init__(self, env)
        if not isinstance(space := env.action_space, gym.spaces.Box):
            raise FamilyError(f"a motor fault needs a Box of actions, not {space}")
        self.space, self.motor_map, self.start, self.steps = space, _motor_map(gains, space.low.size), start, 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        self.steps = 0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        self.steps += 1
        if self.steps > self.start:
            action = (np.ravel(action) @ self.motor_map).reshape(self.space.shape)
            action = action.clip(self.space.low, self.space.high).astype(self.space.dtype)
        return self.env.step(action)


def with_motor_fault(family: Family, gains: Gains, start: int = 0) -> Family:
    """A copy of the family in which every task has the fault."""
    _motor_map(gains, family.spaces[1].shape[0])
    faulty = copy(family)
    vars(faulty).update(
        make=lambda task: MotorFault(family.make(task), gains, start),
        make_rendering=lambda task: MotorFault(family.make_rendering(task), gains, start),
    )
    return faulty


def _motor_map(gains: Gains, motors: int) -> np.ndarray:
    if isinstance(gains, Mapping):
        if stray := [motor for motor in gains if motor not in range(motors)]:
            raise FamilyError(f"there is no motor {stray[0]!r}: they are numbered 0 to {motors - 1}")
        gains = [gains.get(motor, 1) for motor in range(motors)]
    given = np.asarray(gains)
    if (
        given.dtype.kind not in "iuf"
        or given.shape not in ((motors,), (motors, motors))
        or not np.isfinite(given).all()
    ):
        raise FamilyError(f"gains must be {motors} finite numbers, or a matrix of {motors} x {motors}, not {gains!r}")
    return np.diag(given) if given.ndim == 1 else given.copy()
