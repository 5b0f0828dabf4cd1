"""Record an environment's episode as captioned frames, and save them as a GIF that plays in real time."""

from pathlib import Path
from textwrap import wrap
from typing import Any

import gymnasium as gym
import imageio.v3 as imageio
import numpy as np
from PIL import Image, ImageDraw

from ..errors import MetamodelError
from ..storage import replacing

FRAME_RATE = 25  # about; browsers slow down GIFs that are much faster
LAST_FRAME_MS = 1000  # time to read the return before the loop starts again
LINE_HEIGHT, LETTER_WIDTH = 15, 5.5  # pixels
LOOK_DOWN, LOOK_FROM = 0.7, 4.5  # radians and metres, for a robot that roams the plane


class Camera(gym.Wrapper):
    def __init__(self, env: gym.Env, caption: str) -> None:
        super().__init__(env)
        self.caption, self.frames = caption, list[np.ndarray]()
        self.steps, self.earned, self._filmed_step = 0, 0.0, 0
        step_rate = env.metadata.get("render_fps") or FRAME_RATE
        self.stride = max(1, round(step_rate / FRAME_RATE))
        self.frame_ms = 10 * round(100 * self.stride / step_rate)  # a GIF counts in hundredths of a second
        if model := mujoco_model(env):
            _stage(model)

    def reset(self, **options: Any) -> tuple[Any, dict]:
        start = self.env.reset(**options)
        self.frames, self.steps, self.earned = [], 0, 0.0
        self._shoot()
        return start

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        outcome = self.env.step(action)
        self.steps, self.earned = self.steps + 1, self.earned + float(outcome[1])
        if self.steps % self.stride == 0:
            self._shoot()
        return outcome

    def save(self, path: Path) -> None:
        if self._filmed_step != self.steps:
            self._shoot()
        durations = [self.frame_ms] * (len(self.frames) - 1) + [LAST_FRAME_MS]
        with replacing(path) as partial:
            imageio.imwrite(partial, self.frames, plugin="pillow", extension=".gif", duration=durations, loop=0)

    def _shoot(self) -> None:
        picture = np.asarray(self.env.render())
        if picture.ndim != 3 or picture.shape[2] != 3 or picture.dtype != np.uint8:
            raise MetamodelError(
                f"render() must return [height, width, 3] of uint8, not {list(picture.shape)} of {picture.dtype}"
            )
        lines = wrap(self.caption, max(20, int(picture.shape[1] / LETTER_WIDTH)), max_lines=4, placeholder=" ...")
        lines.append(f"step {self.steps}, return {self.earned:.1f}")
        frame = Image.fromarray(np.pad(picture, ((LINE_HEIGHT * len(lines), 0), (0, 0), (0, 0))))
        ImageDraw.Draw(frame).multiline_text((5, 2), "\n".join(lines), fill="white", spacing=2)
        self.frames.append(np.asarray(frame))
        self._filmed_step = self.steps


def mujoco_model(env: gym.Env) -> Any:
    """The environment's `MjModel`, if it has one. Found by name, so that other families need not import MuJoCo."""
    return next((value for value in vars(env.unwrapped).values() if type(value).__name__ == "MjModel"), None)


def _stage(model: Any) -> None:
    """Change how the scene looks, and nothing of its physics."""
    import mujoco

    # A plane collides everywhere but is drawn only to its size, and a fast robot runs off it. Size 0 has no edge.
    for floor in np.flatnonzero(model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE):
        model.geom_size[floor] = 0, 0, 1
        if (material := model.geom_matid[floor]) >= 0:
            # Large squares: small ones seem to stand still, or run backwards, under a fast robot.
            model.mat_texuniform[material], model.mat_texrepeat[material] = True, 1
            model.mat_reflectance[material] = 0
    model.light_castshadow[:] = False  # they are slow without a GPU, and end a few metres from the start
    for camera in np.flatnonzero(model.cam_mode == mujoco.mjtCamLight.mjCAMLIGHT_TRACKCOM):
        body = model.cam_bodyid[camera]
        if model.body_jntnum[body] and model.jnt_type[model.body_jntadr[body]] == mujoco.mjtJoint.mjJNT_FREE:
            # From the side, one cannot tell which way a free body heads. From above, x is right and y is up.
            cos, sin = np.cos(LOOK_DOWN), np.sin(LOOK_DOWN)
            model.cam_poscom0[camera] = LOOK_FROM * np.array([0, -cos, sin])
            model.cam_mat0[camera] = 1, 0, 0, 0, sin, -cos, 0, cos, sin
