"""Export the model, and plan by gradient ascent through the file: python examples/with_pytorch.py RUN"""

import sys

import numpy as np
import torch
from episodes import compare, play, real_task

import metamodel

model = metamodel.load(sys.argv[1])
env = real_task(model.config.env)
dynamics = model.condition(**play(env))

inputs, rows = (torch.zeros(2, dynamics.obs_size), torch.zeros(2, dynamics.action_size)), {0: torch.export.Dim("rows")}
torch.export.save(torch.export.export(dynamics, inputs, dynamic_shapes=(rows, rows)), "dynamics.pt2")
step = torch.export.load("dynamics.pt2").module()  # this needs only torch


def bounded(plan: torch.Tensor) -> torch.Tensor:
    return dynamics.action_low.lerp(dynamics.action_high, (plan.tanh() + 1) / 2)


def act(start: np.ndarray) -> np.ndarray:
    plan = torch.zeros(3, 1, dynamics.action_size, requires_grad=True)
    for _ in range(4):
        obs, total, alive = torch.tensor(start[None], dtype=torch.float32), 0, True
        for action in bounded(plan):
            obs, reward, terminated, _ = step(obs, action)
            total, alive = total + alive * reward, alive & ~terminated
        plan = plan + 0.5 * torch.autograd.grad(total, plan)[0]
    return bounded(plan)[0, 0].detach().numpy()


compare(env, act)
