"""`python docs/picture.py` draws the README's picture: its example, without and with `observe`."""

from pathlib import Path

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure

import metamodel
from metamodel.envs import MotorFault
from metamodel.report.camera import CAPTION_HEIGHT, Camera
from metamodel.report.gl import start_gl

STEPS, SHOWN_STEPS = 200, range(0, 64, 8)
CROP = np.s_[CAPTION_HEIGHT:, 70:-70]


def episode(observes: bool) -> tuple[np.ndarray, float]:
    """A strip of frames, and the return."""
    env = Camera(MotorFault(gym.make("metamodel/hopper_param-v0", task_seed=0, render_mode="rgb_array"), {1: -1}), "")
    agent, obs = metamodel.load("hopper_param").agent(), env.reset(seed=0)[0]
    for _ in range(STEPS):
        action = agent.act(obs)
        next_obs, reward, *_ = env.step(action)
        if observes:
            agent.observe(obs, action, reward, next_obs)
        obs = next_obs
    env.close()
    return np.hstack([env.frames[step // env.stride][CROP] for step in SHOWN_STEPS]), env.earned


if __name__ == "__main__":
    start_gl()
    figure = Figure(figsize=(9, 3.7), layout="constrained")
    for ax, name in zip(figure.subplots(2), ("Not adapting", "Adapting as it goes"), strict=True):
        strip, earned = episode(observes=name != "Not adapting")
        ax.imshow(strip)
        ax.set_title(f"{name}: return {earned:.0f}", loc="left", fontsize=11)
        middles = (np.arange(len(SHOWN_STEPS)) + 0.5) * strip.shape[1] / len(SHOWN_STEPS)
        ax.set(yticks=[], xticks=middles, xticklabels=[f"step {step}" for step in SHOWN_STEPS])
        ax.tick_params(length=0, labelsize=8)
    figure.savefig(Path(__file__).with_name("recovery.jpg"), dpi=110)
