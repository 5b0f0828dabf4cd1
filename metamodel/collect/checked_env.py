"""The boundary to an environment: what goes in is within its space, and all that comes out is checked."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from ..envs.family import Family, flattened
from ..envs.faults import split_reset
from ..envs.stability import StabilityCheck
from ..envs.tasks import task_text
from ..errors import MetamodelError
from ..planners.checks import real_numbers


class CheckedEnv:
    def __init__(self, family: Family, task: np.ndarray) -> None:
        self.family, self.task, self.obs_size = family, task, family.spaces[0].shape[0]
        self.env: gym.Env = flattened(self._call("make", family.make, family.unpack(task)))
        space: Any = self.env.action_space
        self.shape, self.dtype, self.low, self.high = space.shape, space.dtype, space.low, space.high

    def reset(self, seed: int) -> np.ndarray:
        obs, _ = split_reset(self._call("reset", self.env.reset, seed=seed))
        self._check_stability = StabilityCheck(self.env)  # a reset may make a new simulator
        return self._obs("reset", obs)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool]:
        own = action.astype(self.dtype).reshape(self.shape)  # a copy, which the environment may change
        if own.dtype != action.dtype:  # its bounds may have no value in float32
            own.clip(self.low, self.high, out=own)
        given = self._call("step", self.env.step, own)
        self._call("step", self._check_stability)
        if not isinstance(given, tuple | list) or len(given) != 5:
            count = f"{len(given)} values" if isinstance(given, tuple | list) else type(given).__name__
            raise self.error(f"returned {count} from step, not (obs, reward, terminated, truncated, info)")
        obs, reward, terminated, truncated, _ = given
        flags = self._flag("terminated", terminated), self._flag("truncated", truncated)
        return self._obs("step", obs), self._number("reward", reward), *flags

    def error(self, fault: str) -> MetamodelError:
        return MetamodelError(f"the environment of task ({task_text(self.family, self.task)}) {fault}")

    def _call(self, method: str, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        try:
            return function(*arguments, **options)
        except Exception as error:
            raise self.error(f"raised {type(error).__name__} in {method}: {error}") from error

    def _obs(self, method: str, value: Any) -> np.ndarray:
        return self._numbers(f"observation from {method}", value, self.obs_size).ravel()

    def _number(self, name: str, value: Any) -> float:
        return value if isinstance(value, float) else self._numbers(name, value, 1).item()

    def _flag(self, name: str, value: Any) -> bool:
        if not isinstance(value, bool) and self._number(name, value) not in (0, 1):
            raise self.error(f"returned {value!r} for {name}, which must be true or false")
        return bool(np.any(value)) if isinstance(value, list | tuple) else bool(value)

    def _numbers(self, name: str, value: Any, size: int) -> np.ndarray:
        try:
            array = real_numbers(name, value)
        except MetamodelError as error:
            raise self.error(f"returned {value!r:.60}: its {error}") from error
        if array.size != size:
            raise self.error(f"returned {array.size} numbers as its {name}, which must have {size}")
        return array
