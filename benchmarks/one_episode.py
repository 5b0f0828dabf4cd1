"""Prints the median seconds of a decision by the hopper in whichever `metamodel` is imported."""

import warnings
from statistics import median
from time import perf_counter

import gymnasium as gym
import numpy as np
import torch

import metamodel
import metamodel.envs

torch.set_num_threads(1)
torch.cpu._is_avx512_bf16_supported = lambda: False  # a loaded model has no setting for float32
warnings.simplefilter("ignore", metamodel.OutOfDepthWarning)
env, model = gym.make("metamodel/hopper_param-v0", task_seed=0), metamodel.load("hopper_param")


def play(agent):
    obs, rows, seconds = env.reset(seed=0)[0], [], []
    for _ in range(200):
        start, action = perf_counter(), agent.act(obs)
        seconds.append(perf_counter() - start)
        next_obs, reward, *_ = env.step(action)
        rows.append((obs, action, reward, obs := next_obs))
    return [*map(np.array, zip(*rows, strict=True))], median(seconds)


context, _ = play(model.agent(planner="policy"))
print(play(model.agent(model.condition(*context), "guided"))[1])
