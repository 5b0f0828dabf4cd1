"""The pendulum of CaDM's benchmark (Lee et al., 2020)."""

from math import atan2, cos, pi, sin
from typing import Any

import gymnasium as gym
import numpy as np

from .family import Family, Parameter, Split, Task, points, rendering
from .sketch import Sketch

DT, MAX_TORQUE, MAX_SPIN = 0.05, 2.0, 8.0


class PendulumEnv(gym.Env):
    """It starts hanging down; angle 0 is upright."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": round(1 / DT)}

    def __init__(self, mass: float, length: float) -> None:
        self.mass, self.length = mass, length
        limits = np.array([1, 1, MAX_SPIN], np.float32)
        self.observation_space = gym.spaces.Box(-limits, limits)
        self.action_space = gym.spaces.Box(-MAX_TORQUE, MAX_TORQUE, (1,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state = self.np_random.uniform([pi - pi / 8, -0.2], [pi + pi / 8, 0.2])  # angle, spin
        return self._observe(), {}

    def set_observation(self, obs: np.ndarray) -> None:
        self.state = np.array([atan2(obs[1], obs[0]), obs[2]])

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        (angle, spin), torque = self.state.tolist(), min(max(float(action[0]), -MAX_TORQUE), MAX_TORQUE)
        reward = -(((angle + pi) % (2 * pi) - pi) ** 2 + 0.1 * spin**2 + 0.001 * (torque / MAX_TORQUE) ** 2)
        spin += (15 * sin(angle) / self.length + 3 * torque / (self.mass * self.length**2)) * DT
        self.state[:] = angle + spin * DT, min(max(spin, -MAX_SPIN), MAX_SPIN)
        return self._observe(), reward, False, False, {}

    def render(self) -> Any:
        sketch, bob = Sketch(max(2.0, 1.1 * self.length)), self.length * self._observe()[[1, 0]]
        sketch.line((0, 0), bob, "gray")
        sketch.dot(bob, 10 * self.mass ** (1 / 3), "firebrick")
        return sketch.frame()

    def _observe(self) -> np.ndarray:
        return np.array([cos(self.state[0]), sin(self.state[0]), self.state[1]], np.float32)


def _one_of_each(low: list[tuple[float, float]], high: list[tuple[float, float]]) -> list[dict]:
    return [{"mass": low, "length": high}, {"mass": high, "length": low}]


class Pendulum(Family):
    summary = "A pendulum swings up and balances; its mass and length vary"
    parameters = {"mass": Parameter(scale=True), "length": Parameter(scale=True)}
    _train = dict.fromkeys(parameters, points(*(hundredths / 100 for hundredths in range(75, 126, 5))))
    splits = {
        "ood": Split(
            _train,
            _one_of_each(points(0.5, 0.7), points(1.3, 1.5)),
            further={"extreme": _one_of_each(points(0.2, 0.4), points(1.6, 1.8))},
        ),
        "paper": Split(_train),
    }
    alive_between = {}
    obs_names = ("cos_angle", "sin_angle", "spin")

    def make(self, task: Task) -> gym.Env:
        return PendulumEnv(task["mass"].item(), task["length"].item())

    def make_rendering(self, task: Task) -> gym.Env:
        return rendering(self.make(task))
