"""The model as a Gymnasium environment, single or batched."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike
from torch import Tensor

from ..errors import MetamodelError
from ..planners.checks import real_numbers, whole_number
from ._shared import BoundedDynamics, Episodes

__all__ = ["ModelEnv", "ModelVectorEnv"]


class ModelEnv(gym.Env):
    """Episodes begin at a random row of `starts` [N, obs] and are truncated after `max_steps`.

    Steps follow the ensemble's mean, or with `sample` are drawn from it. `info` holds the model's uncertainty.
    With `trust`, a doubtful step earns less, and one that has lost half its trust leaves the state as it was.
    """

    def __init__(
        self,
        dynamics: BoundedDynamics,
        starts: ArrayLike | Tensor,
        max_steps: int,
        *,
        sample: bool = False,
        trust: bool = True,
    ) -> None:
        self._episodes = Episodes(dynamics, starts, max_steps, 1, sample, trust)
        self.observation_space, self.action_space = self._episodes.spaces

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        return self._episodes.restart(self.np_random)[0], {}

    def step(self, action: ArrayLike) -> tuple[np.ndarray, float, bool, bool, dict]:
        batch = self._episodes.advance(real_numbers("action", action)[None], self.np_random)
        obs, reward, terminated, truncated, uncertainty = (part[0] for part in batch)
        return obs, float(reward), bool(terminated), bool(truncated), {"uncertainty": float(uncertainty)}


class ModelVectorEnv(VectorEnv):
    """`num_envs` of `ModelEnv` in one call of the model. As is Gymnasium's default, the step after an end resets."""

    def __init__(
        self,
        dynamics: BoundedDynamics,
        starts: ArrayLike | Tensor,
        max_steps: int,
        num_envs: int,
        *,
        sample: bool = False,
        trust: bool = True,
    ) -> None:
        self._episodes = Episodes(dynamics, starts, max_steps, num_envs, sample, trust)
        self._ended = np.zeros(num_envs, bool)
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space, self.single_action_space = self._episodes.spaces
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict]:
        """With a seed for each environment, each start follows its own seed, and the later steps all of them."""
        rows = (options or {}).get("reset_mask", np.ones(self.num_envs, bool))
        seeds = list(seed) if isinstance(seed, Sequence | np.ndarray) else [None] * self.num_envs
        if len(seeds) != self.num_envs or np.shape(rows) != (self.num_envs,):
            raise MetamodelError(f"a list of seeds and a reset_mask must have {self.num_envs} entries")
        own = {row: whole_number("seed", each) for row, each in enumerate(seeds) if each is not None and rows[row]}
        if own:
            self.np_random = np.random.default_rng([*own.values()])
        elif not isinstance(seed, Sequence | np.ndarray | None):
            super().reset(seed=whole_number("seed", seed))
        self._ended[rows] = False
        obs = self._episodes.restart(self.np_random, rows)
        for row, each in own.items():
            obs = self._episodes.restart(np.random.default_rng(each), slice(row, row + 1))
        return obs, {}

    def step(self, actions: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict]:
        _, reward, terminated, truncated, uncertainty = self._episodes.advance(actions, self.np_random)
        obs, stepped = self._episodes.restart(self.np_random, self._ended), ~self._ended
        for part in (reward, terminated, truncated, uncertainty):
            part[self._ended] = 0
        self._ended = terminated | truncated
        return obs, reward, terminated, truncated, {"uncertainty": uncertainty, "_uncertainty": stepped}
