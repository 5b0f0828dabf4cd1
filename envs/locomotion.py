"""A lean Gymnasium environment over one of Gymnasium's MuJoCo assets."""

import logging
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any
from xml.etree import ElementTree

import gymnasium as gym
import mujoco
import numpy as np

from .stability import StabilityCheck

Reward = Callable[[np.ndarray, np.ndarray], float]  # (root velocity, action)
MOVING_GEOMS = {"geom_size", "geom_pos", "geom_quat", "body_ipos", "body_iquat"}

# Left alone, MuJoCo appends its warnings to a MUJOCO_LOG.TXT in the current folder.
if mujoco.get_mju_user_warning() is None:
    mujoco.set_mju_user_warning(logging.getLogger("mujoco").warning)


@dataclass(frozen=True)
class Robot:
    asset: str
    timestep: float
    frame_skip: int
    position_noise: float
    velocity_noise: float
    normal_position_noise: bool = False
    normal_velocity_noise: bool = False
    root_size: int = 1
    """Leading qpos entries (x, or x and y) that are left out of the observation."""
    min_height: float = -np.inf
    observes_speed: bool = False
    """The observation starts with the root's mean velocity over the last step."""

    def load(self) -> mujoco.MjModel:
        model = copy(_compiled(self.asset))
        model.opt.timestep = self.timestep
        return model


@cache
def _compiled(asset: str) -> mujoco.MjModel:
    """The same physics on every version of MuJoCo."""
    root = ElementTree.fromstring((files("gymnasium") / "envs" / "mujoco" / "assets" / asset).read_bytes())
    total_mass = next(root.iter("compiler")).attrib.pop("settotalmass", None)  # deprecated there
    model = mujoco.MjModel.from_xml_string(ElementTree.tostring(root, "unicode"))
    if total_mass:
        mujoco.mj_setTotalmass(model, float(total_mass))
    # All geoms of an asset have one margin. MuJoCo 3.3 gives it to each contact, and later versions add both geoms'.
    model.geom_margin /= _margin_of_contact()
    return model


def _margin_of_contact() -> float:
    """Between two geoms of margin 1."""
    geom = '<geom size="1" margin="1"/>'
    model = mujoco.MjModel.from_xml_string(
        f'<mujoco><worldbody>{geom}<body pos="0 0 1"><joint/>{geom}</body></worldbody></mujoco>'
    )
    mujoco.mj_forward(model, data := mujoco.MjData(model))
    return data.contact.includemargin[0]


def scale_physics(model: mujoco.MjModel, factors: Mapping[str, np.ndarray]) -> None:
    """Multiply named `MjModel` arrays, element by element."""
    for name, factor in factors.items():
        array = getattr(model.opt, name) if hasattr(model.opt, name) else getattr(model, name)
        array *= factor.reshape(array.shape) if factor.size > 1 else factor
    if "geom_size" in factors:  # bounds that are too large only cost time
        growth = np.broadcast_to(factors["geom_size"], model.geom_size.size).reshape(-1, 3).max(1).clip(min=1)
        model.geom_rbound[:] *= growth
        model.geom_aabb[:, 3:] *= growth[:, None]
    if MOVING_GEOMS & factors.keys():  # each body's tree of bounding boxes was compiled for the old shapes
        model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_MIDPHASE)
    mujoco.mj_setConst(model, mujoco.MjData(model))


class Locomotion(gym.Env):
    """Observation: qpos without the root's position, then qvel."""

    def __init__(
        self, robot: Robot, reward: Reward, physics: Mapping[str, np.ndarray], motors: np.ndarray | None = None
    ) -> None:
        """`motors` multiplies each action, before the reward sees it."""
        self.robot, self.reward, self.motors = robot, reward, motors
        self.model = robot.load()
        scale_physics(self.model, physics)
        self.data = mujoco.MjData(self.model)
        self.dt = robot.timestep * robot.frame_skip
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": round(1 / self.dt)}
        self._speed = np.zeros(robot.root_size * robot.observes_speed)
        size = len(self._speed) + self.model.nq - robot.root_size + self.model.nv
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,), np.float32)
        self.action_space = gym.spaces.Box(-1.0, 1.0, (self.model.nu,), np.float32)
        self._attach()

    def _attach(self) -> None:
        # Views into the simulator's memory, taken once: fetching them is a large part of a step's Python cost.
        self._root, self._pose = np.split(self.data.qpos, [self.robot.root_size])
        self._qvel, self._ctrl = self.data.qvel, self.data.ctrl
        self._check_stability = StabilityCheck(self)
        self._renderer: mujoco.Renderer | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_renderer": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach()  # a copied view no longer looks into the copied simulator

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        mujoco.mj_resetData(self.model, self.data)
        rng, robot = self.np_random, self.robot
        for state, noise, is_normal in (
            (self.data.qpos, robot.position_noise, robot.normal_position_noise),
            (self._qvel, robot.velocity_noise, robot.normal_velocity_noise),
        ):
            state += noise * (rng.standard_normal(len(state)) if is_normal else rng.uniform(-1, 1, len(state)))
        self._speed[:] = 0
        mujoco.mj_normalizeQuat(self.model, self.data.qpos)
        return self._observe(), {}

    def set_observation(self, obs: np.ndarray) -> None:
        """Put the robot in the state that `obs` describes."""
        mujoco.mj_resetData(self.model, self.data)
        self._speed[:], self._pose[:], self._qvel[:] = np.split(obs, [len(self._speed), -len(self._qvel)])

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        before = self._root.copy()
        self._ctrl[:] = action if self.motors is None else self.motors * action
        mujoco.mj_step(self.model, self.data, self.robot.frame_skip)
        self._check_stability()
        velocity = (self._root - before) / self.dt
        if self.robot.observes_speed:
            self._speed = velocity
        reward = self.reward(velocity, self._ctrl)
        obs = self._observe()
        return obs, float(reward), bool(obs[0] <= self.robot.min_height), False, {}

    def _observe(self) -> np.ndarray:
        return np.concatenate((self._speed, self._pose, self._qvel), dtype=np.float32)

    def render(self) -> Any:
        self._renderer = self._renderer or mujoco.Renderer(self.model, 240, 320)
        mujoco.mj_forward(self.model, self.data)
        self._renderer.update_scene(self.data, camera="track")
        return self._renderer.render()

    def close(self) -> None:
        if self._renderer:
            self._renderer.close()
            self._renderer = None
