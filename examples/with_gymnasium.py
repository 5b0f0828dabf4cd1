"""Choose the best of many linear policies inside the model: python examples/with_gymnasium.py RUN"""

import sys

import numpy as np
from episodes import compare, play, real_task

import metamodel
from metamodel.adapters.gymnasium import ModelVectorEnv
from metamodel.adapters.unit_actions import UnitActions

model = metamodel.load(sys.argv[1])
env = real_task(model.config.env)
context, steps, policies = play(env), env.spec.max_episode_steps, 1000
unit = UnitActions(model.condition(**context))
imagined = ModelVectorEnv(unit, context["obs"][:1], steps, num_envs=policies)

rng = np.random.default_rng(0)
weights = rng.normal(size=(policies, *env.action_space.shape, *env.observation_space.shape))
bias = rng.normal(size=imagined.action_space.shape)
obs, returns, alive = imagined.reset(seed=0)[0], np.zeros(policies), np.ones(policies, bool)
while alive.any():
    obs, reward, terminated, truncated, _ = imagined.step(np.tanh(np.einsum("pao,po->pa", weights, obs) + bias))
    returns += alive * reward
    alive &= ~(terminated | truncated)

best = returns.argmax()
compare(env, lambda obs: unit.action(np.tanh(weights[best] @ obs + bias[best])))
