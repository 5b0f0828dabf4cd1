"""pytorch-mppi plans around the trained policy: python examples/with_pytorch_mppi.py RUN"""

import sys

from episodes import compare, play, real_task

import metamodel
from metamodel.adapters.pytorch_mppi import MPPI

model = metamodel.load(sys.argv[1])
env = real_task(model.config.env)
guided = model.guided(model.condition(**play(env)))

# lambda_ is the temperature, in units of the return.
controller = MPPI(guided, num_samples=64, horizon=4, lambda_=0.03)
compare(env, lambda obs: guided.action(obs, controller.command(obs)))
