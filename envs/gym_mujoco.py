"""Any Gymnasium MuJoCo environment as a family, by naming the model arrays to scale."""

from copy import copy
from typing import Any

import gymnasium as gym
import numpy as np

from .family import Family, FamilyError, Parameter, Split, Task, flat_spaces
from .locomotion import scale_physics


class GymMujoco(Family):
    def __init__(self, env_id: str, split: Split) -> None:
        try:
            env = gym.make(env_id)
        except (gym.error.Error, ImportError) as error:
            raise FamilyError(f"cannot make {env_id}: {error}") from error
        with env:
            flat_spaces(env)
        model = getattr(env.unwrapped, "model", None)
        if not hasattr(model, "body_mass"):
            raise FamilyError(f"{env_id} is not a MuJoCo environment; write a Family class for it")
        if not split.train:
            raise FamilyError(f"name what varies in {env_id}, such as `body_mass = [[0.5, 2.0]]` under [tasks.train]")
        self.env_id = env_id
        self.summary = f"{env_id} with varying {', '.join(split.train)}"
        self.parameters = {name: Parameter(_array_size(model, name), scale=True) for name in sorted(split.train)}
        self.splits = {"ood": split, "paper": Split(split.train, tied=split.tied)}
        self.episode_steps = (env.spec and env.spec.max_episode_steps) or self.episode_steps

    def make(self, task: Task) -> gym.Env:
        return self._make(task, None)

    def make_rendering(self, task: Task) -> gym.Env:
        return self._make(task, "rgb_array")

    def _make(self, task: Task, render_mode: str | None) -> gym.Env:
        env: Any = gym.make(self.env_id, render_mode=render_mode, max_episode_steps=-1, disable_env_checker=True)
        scale_physics(env.unwrapped.model, task)
        return env


def _array_size(model: Any, name: str) -> int:
    array = getattr(model.opt, name, getattr(model, name, None))
    if not isinstance(array, np.ndarray) or array.dtype.kind != "f" or not array.any():
        raise FamilyError(
            f"{name!r} is not a MuJoCo model array with something to scale; "
            "try body_mass, body_inertia, geom_friction, dof_damping, actuator_gear or gravity"
        )
    scale_physics(scaled := copy(model), {name: np.full(array.size, 2.0)})
    if not np.allclose(getattr(scaled.opt if hasattr(scaled.opt, name) else scaled, name), 2 * array):
        raise FamilyError(f"MuJoCo derives {name} from other arrays, so scaling it would do nothing")
    return array.size
