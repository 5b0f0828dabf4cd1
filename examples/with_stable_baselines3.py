"""Stable-Baselines3's PPO trains inside the model: python examples/with_stable_baselines3.py RUN"""

import sys

from episodes import compare, play, real_task

import metamodel
from metamodel.adapters.stable_baselines3 import ModelVecEnv
from metamodel.adapters.unit_actions import UnitActions

# isort: split
from stable_baselines3 import PPO

model = metamodel.load(sys.argv[1])
env = real_task(model.config.env)
context = play(env)
unit = UnitActions(model.condition(**context))  # PPO explores around 0, with a spread of 1

# Short episodes from logged states keep the model close to what it knows.
imagined = ModelVecEnv(unit, starts=context["obs"], max_steps=25, num_envs=64)
learner = PPO("MlpPolicy", imagined, n_steps=16, batch_size=256, n_epochs=4, learning_rate=3e-3, gamma=0.9, seed=0)
learner.learn(20_000)
compare(env, lambda obs: unit.action(learner.predict(obs, deterministic=True)[0]))
