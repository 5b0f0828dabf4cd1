"""TorchRL's CEM planner plans in the model: python examples/with_torchrl.py RUN"""

import sys

from episodes import compare, play, real_task

import metamodel
from metamodel.adapters.torchrl import CEMPlanner, ModelEnv

# isort: split
import torch
from tensordict import TensorDict

model = metamodel.load(sys.argv[1])
env = real_task(model.config.env)
context = play(env)

imagined = ModelEnv(model.condition(**context), starts=context["obs"][:1])
planner = CEMPlanner(imagined)
compare(env, lambda obs: planner(TensorDict(observation=torch.tensor(obs, dtype=torch.float32)))["action"].numpy())
