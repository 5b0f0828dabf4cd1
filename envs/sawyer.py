"""Meta-World's reaching arm, set to one task. Only `reach` imports this."""

import pickle
from functools import partial
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np
from metaworld.envs import SawyerReachEnvV3
from metaworld.types import Task

from . import locomotion  # noqa: F401 - keeps MuJoCo's log out of the user's folder


class SeededReach(SawyerReachEnvV3):
    def __init__(self, positions: np.ndarray, **rendering: Any) -> None:
        super().__init__(**rendering)
        self._made_with = positions, rendering
        setting = {"env_cls": SawyerReachEnvV3, "rand_vec": positions, "partially_observable": True}
        self.set_task(Task("reach-v3", pickle.dumps(setting)))

    def __reduce__(self) -> tuple:
        """As with Gymnasium's own robots, a copy is made anew, and needs a reset."""
        return partial(SeededReach, self._made_with[0], **self._made_with[1]), ()

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        gym.Env.reset(self, seed=seed)  # Gymnasium asks for this, and Meta-World drops the seed
        return super().reset()

    def _get_quat_objects(self) -> np.ndarray:
        """What Meta-World asks of SciPy, which takes as long over it as over the physics."""
        turn = np.empty(4)
        mujoco.mju_mat2Quat(turn, self.data.geom("objGeom").xmat)
        return turn[[1, 2, 3, 0]] * np.sign(turn[np.abs(turn).argmax()])
