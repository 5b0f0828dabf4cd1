"""Stable-Baselines3's SAC with its default settings, learning one task from scratch."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import gymnasium as gym
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from metamodel.collect.dataset import Dataset
from metamodel.study.grid import find_study, read_study

from .timing import Figures, Mean


def scratch() -> Figures:
    """SAC from scratch, after so many episodes, in the tasks of the default study's first learning curves"""
    torch.set_num_threads(1)
    cells, found = read_study(find_study(Path("default"))).cells, defaultdict(list)
    firsts = {cell.config.env: cell.config for cell in reversed(cells) if cell.config.evaluation.episodes}
    for name, config in firsts.items():
        tasks = Dataset(config).benchmark.tasks["ood"][: config.evaluation.curve_tasks or None]
        for seed, task in enumerate(tasks):
            for played, earned in enumerate(_sac(name, task, seed, config.evaluation.episodes)):
                found[f"{name}, {played}"].append(earned)
    return {name: Mean.of(values) for name, values in found.items()}


def _sac(name: str, task: object, seed: int, episodes: int) -> Iterator[float]:
    """At first and after each episode: the return of its mode, in an episode that it does not learn from."""
    env, test = (Monitor(gym.make(f"metamodel/{name}-v0", task=task)) for _ in range(2))
    learner = SAC("MlpPolicy", env, seed=seed, device="cpu")
    test.reset(seed=seed)
    for played in range(episodes + 1):
        if played:
            learner.learn(env.spec.max_episode_steps, reset_num_timesteps=False)
        yield float(evaluate_policy(learner, test, n_eval_episodes=1)[0])
