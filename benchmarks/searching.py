"""Plain planners with no policy to guide them, ours and other libraries', with trust and without."""

import warnings
from collections.abc import Callable
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from mbrl.planning import create_trajectory_optim_agent_for_model
from omegaconf import OmegaConf
from tensordict import TensorDict

import metamodel.envs  # registers the families with Gymnasium
from metamodel.adapters import mbrl, pytorch_mppi, torchrl
from metamodel.meta_model import MetaModel
from metamodel.model.dynamics import TaskDynamics
from metamodel.planners import MPC

from .timing import Figures, Mean

Act = Callable[[np.ndarray], np.ndarray]

TASKS, STEPS = 3, 200
CEM = {"num_iterations": 4, "population_size": 200, "elite_ratio": 0.1, "alpha": 0.1, "return_mean_elites": True}
MBRL = {
    "_target_": "mbrl.planning.TrajectoryOptimizerAgent",
    "_recursive_": False,
    "action_lb": "???",
    "action_ub": "???",
    "planning_horizon": 15,
    "optimizer_cfg": {"_target_": "mbrl.planning.CEMOptimizer", "device": "cpu"} | CEM,
}


def ours(dynamics: TaskDynamics, trust: bool) -> Act:
    return MPC(dynamics, dynamics.action_low, dynamics.action_high, trust=trust).act


def with_mbrl(dynamics: TaskDynamics, trust: bool) -> Act:
    return create_trajectory_optim_agent_for_model(mbrl.ModelEnv(dynamics, trust=trust), OmegaConf.create(MBRL), 1).act


def with_mppi(dynamics: TaskDynamics, trust: bool) -> Act:
    return pytorch_mppi.MPPI(dynamics, trust=trust).command


def with_torchrl(dynamics: TaskDynamics, trust: bool) -> Act:
    planner = torchrl.CEMPlanner(torchrl.ModelEnv(dynamics, np.zeros(dynamics.obs_size), trust=trust))
    return lambda obs: planner(TensorDict(observation=torch.tensor(obs, dtype=torch.float32)))["action"]


PLANNERS = {"our MPC": ours, "mbrl-lib's CEM": with_mbrl, "pytorch-mppi": with_mppi, "TorchRL's CEM": with_torchrl}


def searching(model: MetaModel) -> Figures:
    """Real return over 200 steps in 3 tasks in range, after a context of 200 steps by the policy"""
    returns: dict[str, list[float]] = {}
    for task in range(TASKS):
        env, dynamics = conditioned(model, task)
        makers = {"our policy: with trust": lambda dynamics: model.agent(dynamics, "policy").act}
        for name, make in PLANNERS.items():
            makers |= {f"{name}: with trust": partial(make, trust=True), f"{name}: without": partial(make, trust=False)}
        for name, make in makers.items():
            torch.manual_seed(task)
            returns.setdefault(name, []).append(play(env, make(dynamics))["reward"].sum())
    return {name: Mean.of(some) for name, some in returns.items()}


def conditioned(model: MetaModel, task: int) -> tuple[gym.Env, TaskDynamics]:
    env = gym.make(f"metamodel/{model.config.env}-v0", task_seed=task)
    with warnings.catch_warnings(action="ignore", category=metamodel.OutOfDepthWarning):
        return env, model.condition(**play(env, model.agent(planner="policy").act, seed=100 + task))


def play(env: gym.Env, act: Act, seed: int = 0) -> dict[str, np.ndarray]:
    obs, rows, done = env.reset(seed=seed)[0], [], False
    while not done and len(rows) < STEPS:
        action = np.asarray(act(obs))
        next_obs, reward, terminated, truncated, _ = env.step(action)
        rows.append({"obs": obs, "action": action, "reward": reward, "next_obs": next_obs})
        obs, done = next_obs, terminated or truncated
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}
