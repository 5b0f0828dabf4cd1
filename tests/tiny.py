"""Episodes in the tiny `point_goal` family."""

from dataclasses import replace

import gymnasium as gym
import numpy as np

import metamodel.envs  # noqa: F401 - registers the families
from metamodel.config_files import overlay

GOAL = (-0.6, 0.5)


def point_env(goal=GOAL):
    return gym.make("metamodel/point_goal-v0", task=goal)


def play(env, act, seed=0, observe=None):
    """One episode, as the arrays that `condition` takes."""
    obs, rows, done = env.reset(seed=seed)[0], [], False
    while not done:
        action = np.asarray(act(obs), dtype=np.float32)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        rows.append((obs, action, reward, next_obs))
        if observe:
            observe(*rows[-1])
        obs, done = next_obs, terminated or truncated
    return dict(zip(("obs", "action", "reward", "next_obs"), map(np.array, zip(*rows, strict=True)), strict=True))


def point_context(goal=GOAL, seed=0):
    rng = np.random.default_rng(seed)
    return play(point_env(goal), lambda obs: rng.uniform(-1, 1, 2), seed)


def point_return(act, goal=GOAL, seed=1):
    return play(point_env(goal), act, seed)["reward"].sum()


def best_return(goal=GOAL):
    return point_return(lambda obs: np.clip((np.array(goal) - obs) / 0.2, -1, 1), goal)


def with_settings(model, **adapt):
    return replace(model, config=overlay(model.config, {"adapt": adapt}))
