"""The model as Stable-Baselines3's own batched environment, since it does not take Gymnasium's."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from ._shared import BoundedDynamics, Episodes, needs

with needs("Stable-Baselines3", "pip install stable-baselines3"):
    from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvStepReturn

__all__ = ["ModelVecEnv"]


class ModelVecEnv(VecEnv):
    """Takes the arguments of the Gymnasium adapter's `ModelVectorEnv`. An episode restarts in the step that ends it."""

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
        self._rng, self.render_mode = np.random.default_rng(), None
        super().__init__(num_envs, *self._episodes.spaces)

    def reset(self) -> np.ndarray:
        if self._seeds[0] is not None:
            self._rng = np.random.default_rng(self._seeds[0])
        self._reset_seeds()
        return self._episodes.restart(self._rng)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        obs, reward, terminated, truncated, uncertainty = self._episodes.advance(self._actions, self._rng)
        ended, timed_out = terminated | truncated, truncated & ~terminated
        infos: list[dict[str, Any]] = [
            {"uncertainty": doubt, "TimeLimit.truncated": flag}
            for doubt, flag in zip(uncertainty.tolist(), timed_out.tolist(), strict=True)
        ]
        for row in ended.nonzero()[0]:
            infos[row]["terminal_observation"] = obs[row]
        return self._episodes.restart(self._rng, ended), reward, ended, infos

    def close(self) -> None:
        """There is nothing to release."""

    # There are no inner environments, so this one answers for each of them.

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        setattr(self, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        result = getattr(self, method_name)(*args, **kwargs)
        return [result for _ in self._get_indices(indices)]

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]
