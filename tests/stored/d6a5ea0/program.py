"""A user's program that calls all that the manual of commit d6a5ea0 shows. Run it in a copy of this folder.

It leaves what it computes in `answers`; answers.json has what that release computed. Never edit either.
"""

import contextlib
import json
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from mbrl.planning import create_trajectory_optim_agent_for_model
from omegaconf import OmegaConf
from tensordict import TensorDict
from torchrl.modules import CEMPlanner

import metamodel
from metamodel.adapters import gymnasium, mbrl, pytorch_mppi, stable_baselines3, torchrl
from metamodel.cli import main
from metamodel.envs import Family, Parameter, Split, Symmetry
from metamodel.methods import Contexts, Objective, Setup
from metamodel.planners import MPC, Dynamics, SearchSettings, Step
from metamodel.workers import Shared, Workers, open_workers

TINY = {
    "preset": "smoke",
    "tasks": {"test_count": 2},
    "collect": {"steps": 600, "oracle_steps": 200, "ood_oracle_steps": 200, "checkpoints": 3, "steps_per_update": 50},
    "model": {"probe_updates": 4, "updates": 8, "width": 8},
    "policy": {"updates": 8},
    "adapt": {"dyna_updates": 2},
    "quiet": True,
}


class Cart(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Box(-10, 10, (1,))

    def __init__(self, mass):
        self.mass = mass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-0.1, 0.1, 1)
        return self.state, {}

    def step(self, action):
        self.state = self.state + 0.01 * action / self.mass
        return self.state, -abs(self.state[0]), abs(self.state[0]) >= 2, False, {}


class Carts(Family):
    parameters = {"mass": Parameter(size=1, scale=True, angle=False, limits=(0, np.inf))}
    splits = {"ood": Split(train={"mass": [(1, 2)]}, ood={"mass": [(2.5, 3)]})}
    episode_steps = 10
    alive_between = {0: (-2, 2)}

    def make(self, task):
        return Cart(task["mass"].item())

    def symmetries(self):
        return [Symmetry(obs=-np.eye(1), action=-np.eye(1))]

    def posture_cost(self, obs):
        return np.abs(obs[..., 0])


class RewardPrediction(Objective):
    def __init__(self, setup: Setup):
        super().__init__(setup)
        self.head = torch.nn.Linear(setup.domain.obs_size + setup.domain.action_size + setup.config.model.z_size, 1)

    def loss(self, contexts: Contexts):
        rows = contexts.sampler.rows(contexts.tasks, 4, contexts.generator)
        inputs = torch.cat([self.domain.inputs(rows.obs, rows.action), contexts.z[:, None].expand(-1, 4, -1)], dim=-1)
        return (self.head(inputs)[..., 0] - self.domain.reward(rows.reward)).square().mean()


class Line(Dynamics):
    def step(self, obs, action):
        x = obs[..., 0] + 0.1 * action[..., 0]
        return Step(x[..., None], -(x - 1).abs(), x.abs() > 5, torch.zeros_like(x))


def episode(goal):
    env = gym.make("metamodel/point_goal-v0", task=goal)
    path, actions, rewards = [env.reset(seed=0)[0]], np.sin(np.arange(50.0)).reshape(25, 2), []
    for action in actions:
        obs, reward, *_ = env.step(action)
        path.append(obs)
        rewards.append(reward)
    return {"obs": np.array(path[:-1]), "action": actions, "reward": np.array(rewards), "next_obs": np.array(path[1:])}


def the_model(model, context):
    dynamics, start, action = model.condition(**context, terminated=np.zeros(25)), context["obs"][0], [0.5, -0.5]
    step, predicted, novelty = dynamics.step(start, action), dynamics.predict(start, action), dynamics.novelty
    obs = torch.zeros(2, requires_grad=True)
    dynamics.step(obs, action, sample=True, generator=torch.Generator()).reward.backward()
    rows = {0: torch.export.Dim("rows")}
    exported = torch.export.export(dynamics, (torch.zeros(2, 2), torch.zeros(2, 2)), dynamic_shapes=(rows, rows))
    agent = model.agent()
    agent.reset()
    for row in zip(*context.values(), strict=True):
        agent.observe(*row)
    return {
        "step": [*step.next_obs.tolist(), step.reward.item(), step.terminated.item(), step.uncertainty.item()],
        "members": [dynamics.members, len(dynamics.step(start, action, member="all").reward)],
        "member": dynamics.step(start, action, member=0).next_obs.tolist(),
        "predicted": predicted.mean.tolist(),
        "widths": [len(x) for x in (predicted.aleatoric, predicted.epistemic, predicted.std, obs.grad)],
        "novelty is known": [np.isfinite([novelty.score, novelty.distance, novelty.misfit]).all().item()],
        "exported": exported.module()(torch.zeros(3, 2), torch.ones(3, 2))[0][0].tolist(),
        "policy": model.agent(dynamics, planner="policy").act(start).tolist(),
        "planners": [len(x.act(start)) for x in (agent, *(model.agent(dynamics, p) for p in ("guided", "mpc")))],
    }


def other_planners(dynamics, start):
    search = {"_target_": "mbrl.planning.CEMOptimizer", "device": "cpu", "num_iterations": 2, "population_size": 20}
    config = {"_target_": "mbrl.planning.TrajectoryOptimizerAgent", "_recursive_": False, "planning_horizon": 2}
    config |= {"action_lb": "???", "action_ub": "???", "optimizer_cfg": search | {"elite_ratio": 0.1, "alpha": 0.1}}
    model_env = mbrl.ModelEnv(dynamics, sample=True, seed=0)
    cem = CEMPlanner(torchrl.ModelEnv(dynamics, starts=start), 2, optim_steps=1, num_candidates=20, top_k=5)
    actions = [
        create_trajectory_optim_agent_for_model(model_env, OmegaConf.create(config), num_particles=3).act(start),
        pytorch_mppi.MPPI(dynamics, num_samples=20, horizon=2, lambda_=0.2).command(start),
        cem(TensorDict(observation=torch.tensor(start)))["action"],
    ]
    single = gymnasium.ModelEnv(dynamics, starts=start, max_steps=25)
    batched = gymnasium.ModelVectorEnv(dynamics, starts=start, max_steps=25, num_envs=2, sample=False)
    vec = stable_baselines3.ModelVecEnv(dynamics, starts=start, max_steps=25, num_envs=2)
    single.reset(seed=0), batched.reset(seed=0), vec.reset()
    ours = MPC(Line(), low=[-1], high=[1], settings=SearchSettings(optimiser="cem", horizon=1, plans=200, iterations=5))
    ours.reset()
    return {
        "actions": [len(action) for action in actions],
        "environments": [
            *single.step([1, 1])[0].tolist(),
            *(x.step(np.ones((2, 2)))[0].item(0) for x in (batched, vec)),
        ],
        "our planner": ours.act([0.0]).tolist(),
    }


def commands():
    """What they write, as the keys of results.json and the number of its rows."""
    for line in (
        "envs",
        "report finished",
        "train --data dataset --config small.toml --seed 1 --set model.updates=4 --set policy.updates=4 --out again",
        "evaluate finished --planner policy --set adapt.fit=false --out scored",
        "collect --config small.toml --out dataset",
        "study study.toml --out study --dry-run",
    ):
        words = line.split()
        main(words + ["--workers", "0"] * (words[0] not in ("envs", "report")))
    results = json.loads(Path("again/results.json").read_text())
    return {"keys": [*results], "row keys": [*results["rows"][0]], "rows": [len(results["rows"])]}


def answers():
    context = episode((-0.3, 0.3))
    with warnings.catch_warnings(), contextlib.chdir(Path(__file__).parent):
        warnings.simplefilter("ignore", metamodel.OutOfDepthWarning)
        model = metamodel.load("finished", device="cpu")
        found = the_model(model, context) | other_planners(model.condition(**context), context["obs"][0]) | commands()

        logs = [episode(goal) for goal in ((0, 1), (1, 0), (0, 0))]
        own = metamodel.train("own logs", data=logs, workers=0, device="cpu", allow_pickle=False, **TINY)
        free = metamodel.train("own", env="program:Carts", method="program:RewardPrediction", model_free=True, **TINY)
        task = free.condition([[0.0]], [[1.0]], [0.0], [[0.1]])
        found["trained"] = [len(own.agent().act([0, 0])), len(free.agent(task).act([0.0]))]

    with open_workers(0) as workers:
        shared = workers.share(2)
        workers.submit("power", pow, shared, 3)
        found["workers"] = [*dict(workers.results()).values(), isinstance(shared, Shared), isinstance(workers, Workers)]
    try:
        metamodel.load("absent")
    except metamodel.MetamodelError as error:
        found["error"] = [isinstance(error, ValueError)]
    hopper = gym.make("metamodel/hopper_param-v0", task_seed=0)
    found["shipped"] = [len(metamodel.load("hopper_param").agent().act(hopper.reset(seed=0)[0]))]
    return found
