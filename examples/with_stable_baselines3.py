"""Stable-Baselines3's PPO trains inside the model: python examples/with_stable_baselines3.py RUN"""

import sys

from episodes import compare, play, real_task

import metamodel
from metamodel.adapters.stable_baselines3 import ModelVecEnv
from metamodel.adapters.unit_actions import UnitActions

# isort: split
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecNormalize

model = metamodel.load(sys.argv[1])
env = real_task(model.config.env)
unit = UnitActions(model.condition(**play(env)))  # PPO explores around 0, with a spread of 1

# Episodes start from the states that the model keeps of its logs, so the learner meets good ones from the first.
imagined = VecNormalize(ModelVecEnv(unit, starts=model.memory.data.obs, max_steps=50, num_envs=128))
learner = PPO("MlpPolicy", imagined, n_steps=32, batch_size=512, n_epochs=5, learning_rate=2e-3, gamma=0.97, seed=0)
learner.learn(min(2000 * env.spec.max_episode_steps, 1_000_000))
compare(env, lambda obs: unit.action(learner.predict(imagined.normalize_obs(obs), deterministic=True)[0]))
