"""Our MPC with the true simulator as its model: python examples/true_simulator.py RUN"""

import sys

import gymnasium as gym
import numpy as np
import torch
from episodes import compare, real_task

import metamodel
from metamodel.planners import MPC, SearchSettings, Step


def state(env: gym.Env) -> list[np.ndarray]:
    """Views of a simulator's state. The planner never looks inside an observation, so this can stand in for one."""
    if hasattr(env, "data"):
        return [env.data.qpos, env.data.qvel, env.data.mocap_pos.reshape(-1)]
    return [env.state if hasattr(env, "state") else env.position]


class Simulator:
    def __init__(self, family: str) -> None:
        self.env = real_task(family).unwrapped
        self.env.reset(seed=1)

    def step(self, obs: torch.Tensor, action: torch.Tensor) -> Step:
        rows = [self.one(*row) for row in zip(obs.flatten(0, -2).numpy(), action.flatten(0, -2).numpy(), strict=True)]
        after, reward, ended = (torch.tensor(np.array(x)).unflatten(0, obs.shape[:-1]) for x in zip(*rows, strict=True))
        return Step(after.float(), reward.float(), ended, uncertainty=torch.zeros(reward.shape))

    def one(self, values: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, float, bool]:
        for part in state(self.env):
            part[:], values = values[: len(part)], values[len(part) :]
        self.env.curr_path_length = 0  # Meta-World counts steps, and refuses to go past its limit
        _, reward, terminated, _, _ = self.env.step(action)
        return np.concatenate(state(self.env)), reward, terminated


if __name__ == "__main__":
    family = metamodel.load(sys.argv[1]).config.env
    env = real_task(family)
    settings = SearchSettings(plans=24, iterations=2, elite_share=0.15, noise=0.6)  # a simulator is slow
    agent = MPC(Simulator(family), env.action_space.low, env.action_space.high, settings)
    compare(env, lambda obs: agent.act(np.concatenate(state(env.unwrapped))))
