"""A user's program that follows the manual of release 0.2.0. Run it in a copy of this folder, and never edit it."""

import gymnasium as gym
import numpy as np
import torch

import metamodel
from metamodel.adapters.gymnasium import ModelEnv
from metamodel.cli import main
from metamodel.envs import MotorFault
from metamodel.planners import MPC, SearchSettings

model = metamodel.load("finished", device="cpu")
env = MotorFault(gym.make("metamodel/point_goal-v0", task=(-0.3, 0.3)), {1: -1})
agent, rows, random = model.agent(), [], np.random.default_rng(0)
agent.reset()
obs = env.reset(seed=0)[0]
for _ in range(25):
    action = np.clip(agent.act(obs) + random.normal(size=2), -1, 1)
    next_obs, reward, *_ = env.step(action)
    agent.observe(obs, action, reward, next_obs)
    rows.append((obs, action, reward, obs := next_obs))
agent.reset()

dynamics = model.condition(*map(np.array, zip(*rows, strict=True)))
facts = dynamics.novelty.score, dynamics.explains_context, agent.changes, agent.dynamics.motor_map
step, predicted = dynamics.step([0, 0], [1, 1]), dynamics.predict([0, 0], [1, 1])
path = dynamics.rollout(torch.zeros(4, 2), torch.ones(4, 3, 2), level=0.9)
actions = [model.agent(dynamics, planner).act(obs) for planner in ("policy", "guided", "mpc")]
actions.append(model.guided(dynamics).action(obs, [0, 0]))
actions.append(MPC(dynamics, [-1, -1], [1, 1], SearchSettings(horizon=2)).act(obs))
own = model.agent(dynamics, reward=lambda obs, action, next_obs: -next_obs.norm(dim=-1))
actions.append(torch.export.export(own.policy, (torch.zeros(2),)).module()(torch.from_numpy(obs)).numpy())
simulated = ModelEnv(dynamics, starts=obs, max_steps=5).reset(seed=0)

main(["evaluate", "finished", "--planner", "policy", "--set", "adapt.fit=false", "--out", "scored", "--workers", "0"])
main(["evaluate", "table", "--data", "carts.csv", "--out", "judged"])
main(["train", "--config", "table.toml", "--data", "carts.csv", "--from", "table", "--out", "tuned", "--workers", "0"])
