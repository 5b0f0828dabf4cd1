"""pytorch-mppi plans in the model: python examples/with_pytorch_mppi.py RUN"""

import sys

from episodes import compare, play, real_task

import metamodel
from metamodel.adapters.pytorch_mppi import MPPI

model = metamodel.load(sys.argv[1])
env = real_task(model.config.env)
controller = MPPI(model.condition(**play(env)))
compare(env, lambda obs: controller.command(obs).numpy())
