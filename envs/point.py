"""A tiny analytic family that trains in seconds."""

from typing import Any

import gymnasium as gym
import numpy as np

from .family import Family, Parameter, Split, Task, rendering
from .sketch import Sketch


class PointEnv(gym.Env):
    """A point moves up to 0.2 a step along each axis, and earns 1 less its distance from the goal."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, goal: np.ndarray) -> None:
        self.goal = goal
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
        self.action_space = gym.spaces.Box(-1.0, 1.0, (2,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-0.1, 0.1, 2)
        return self.position.astype(np.float32), {}

    def set_observation(self, obs: np.ndarray) -> None:
        self.position = obs.astype(float)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.position = self.position + 0.2 * np.clip(action, -1, 1) + self.np_random.normal(0, 0.01, 2)
        reward = 1 - float(np.linalg.norm(self.position - self.goal))
        return self.position.astype(np.float32), reward, False, False, {}

    def render(self) -> Any:
        sketch = Sketch(max(1.5, 1.2 * np.abs(self.goal).max()))
        sketch.dot(self.goal, 10, "seagreen")
        sketch.dot(self.position, 6, "firebrick")
        return sketch.frame()


class PointGoal(Family):
    summary = "A point in the plane reaches a hidden goal; trains in seconds"
    parameters = {"goal_x": Parameter(), "goal_y": Parameter()}
    splits = {
        "ood": Split({"goal_x": [(-1, 0.5)], "goal_y": [(-1, 1)]}, {"goal_x": [(0.8, 1.2)]}),
        "paper": Split({"goal_x": [(-1, 1.2)], "goal_y": [(-1, 1)]}),
    }
    episode_steps = 25
    alive_between = {}
    obs_names = ("x", "y")

    def make(self, task: Task) -> gym.Env:
        return PointEnv(np.concatenate([task["goal_x"], task["goal_y"]]))

    def make_rendering(self, task: Task) -> gym.Env:
        return rendering(self.make(task))
