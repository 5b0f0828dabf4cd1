"""A planner of your own, the cross-entropy method in plain PyTorch: python examples/with_pytorch.py RUN"""

import sys

import numpy as np
import torch
from episodes import compare, play, real_task

import metamodel

HORIZON, PLANS, ELITES, ITERATIONS = 12, 128, 12, 3

model = metamodel.load(sys.argv[1])
env = real_task(model.config.env)
dynamics = model.condition(**play(env))
low, high = dynamics.action_low, dynamics.action_high
plan = ((low + high) / 2).repeat(HORIZON, 1)


def score(start: np.ndarray, plans: torch.Tensor) -> torch.Tensor:
    obs, total, alive = torch.tensor(start, dtype=torch.float32), 0, True
    for action in plans.unbind(1):
        step = dynamics.step(obs, action)
        reward = step.reward - (1 - step.trust**4) * step.stake  # a doubtful step earns less
        obs = torch.where(step.trust[:, None] < 0.5, obs, step.next_obs)  # and a lost one leads nowhere
        total, alive = total + alive * reward, alive & ~step.terminated
    return total


def act(start: np.ndarray) -> np.ndarray:
    plan[:-1], spread = plan[1:].clone(), 0.2 * (high - low)
    for _ in range(ITERATIONS):
        plans = (plan + spread * torch.randn(PLANS, *plan.shape)).clamp(low, high)
        elites = plans[score(start, plans).topk(ELITES).indices]
        plan[:], spread = elites.mean(0), elites.std(0)
    return plan[0].numpy().copy()


compare(env, act)
