"""Evolve a small policy inside the model: python examples/with_gymnasium.py RUN"""

import sys

import numpy as np
from episodes import compare, play, real_task

import metamodel
from metamodel.adapters.gymnasium import ModelVectorEnv
from metamodel.adapters.unit_actions import UnitActions

POLICIES, STARTS, WIDTH, GENERATIONS = 150, 6, 8, 30

model = metamodel.load(sys.argv[1])
env = real_task(model.config.env)
context, steps = play(env), min(env.spec.max_episode_steps, 120)
unit = UnitActions(model.condition(**context))
logged = model.memory.data.obs.numpy()  # the states that the model keeps of its logs
starts = np.vstack([logged[:: len(logged) // 100 + 1], context["obs"][[0] * 30]])  # and where episodes begin
imagined = ModelVectorEnv(unit, starts, steps, num_envs=POLICIES * STARTS)
centre, scale = logged.mean(0), logged.std(0) + 1e-6
shapes = (len(centre) + 1, WIDTH), (WIDTH, *env.action_space.shape)


def act(layers: list[np.ndarray], obs: np.ndarray) -> np.ndarray:
    """Of one policy, or of one for each row."""
    x = np.concatenate([(obs - centre) / scale, np.ones_like(obs[..., :1])], axis=-1)[..., None, :]
    return np.tanh(np.tanh(x @ layers[0]) @ layers[1])[..., 0, :]


def returns(layers: list[np.ndarray]) -> np.ndarray:
    """Of each policy, from the same few starts."""
    obs = imagined.reset(seed=np.tile(rng.integers(2**31, size=STARTS), POLICIES))[0]
    layers, total, alive = [each.repeat(STARTS, 0) for each in layers], np.zeros(len(obs)), np.ones(len(obs), bool)
    while alive.any():
        obs, reward, terminated, truncated, _ = imagined.step(act(layers, obs))
        total += alive * reward
        alive &= ~(terminated | truncated)
    return total.reshape(POLICIES, STARTS).mean(1)


rng = np.random.default_rng(0)
population = [rng.normal(size=(POLICIES, *shape)) for shape in shapes]
for generation in range(GENERATIONS):
    best = returns(population).argsort()[::-1][: POLICIES // 10]
    elites, mutation = [each[best] for each in population], 0.5 * (1 - generation / GENERATIONS)
    population = [rng.normal(each.repeat(10, 0), mutation) for each in elites]

compare(env, lambda obs: unit.action(act([each[0] for each in elites], obs)))
