"""What needs a trained run: decisions beside PETS, other libraries' planners, and bfloat16."""

from collections.abc import Callable
from functools import partial

import torch
from mbrl.planning import create_trajectory_optim_agent_for_model
from omegaconf import OmegaConf

from metamodel.adapters.guided import GuidedDynamics
from metamodel.adapters.mbrl import ModelEnv
from metamodel.adapters.pytorch_mppi import MPPI
from metamodel.collect.dataset import Dataset
from metamodel.collect.simulators import Simulators, returns
from metamodel.eval.protocol import trials
from metamodel.eval.trials import gather, with_context
from metamodel.meta_model import MetaModel

from .ensemble import computing_in
from .timing import Figures, Mean, beside, in_turn

# mbrl-lib's examples/conf/overrides/pets_hopper.yaml and algorithm/pets.yaml.
PETS_PARTICLES = 20
PETS = {
    "_target_": "mbrl.planning.TrajectoryOptimizerAgent",
    "_recursive_": False,
    "action_lb": "???",
    "action_ub": "???",
    "planning_horizon": 30,
    "optimizer_cfg": {
        "_target_": "mbrl.planning.CEMOptimizer",
        "device": "cpu",
        "num_iterations": 5,
        "population_size": 350,
        "elite_ratio": 0.1,
        "alpha": 0.1,
        "return_mean_elites": True,
    },
}
LENT_MPPI = {"num_samples": 64, "horizon": 4, "lambda_": 0.03, "iterations": 1}
LENT_CEM = {"elite_ratio": 0.1, "alpha": 0.1, "return_mean_elites": True}
LENT_OPTIMISERS = {
    "CEM": LENT_CEM,
    "ICEM": LENT_CEM | {"population_decay_factor": 1.25, "colored_noise_exponent": 2.0, "keep_elite_frac": 0.3},
    "MPPI": {"num_iterations": 1, "gamma": 5.0, "sigma": 0.01, "beta": 0.9},
}


@computing_in(torch.float32)
@torch.no_grad()
def planning(model: MetaModel, dataset: Dataset) -> Figures:
    """One decision of two of our planners, beside PETS on our model with mbrl-lib's settings for its hopper"""
    context = gather(trials(dataset, "iid", model.config.seed)[0])[0][0]
    dynamics, obs = model.dynamics([model.infer(context)]).for_user(context), context.obs[50].numpy()
    pets = create_trajectory_optim_agent_for_model(ModelEnv(dynamics), OmegaConf.create(PETS), PETS_PARTICLES)
    agents = {"PETS": pets, **{name: model.agent(dynamics, planner=name) for name in ("policy", "guided")}}
    return beside("PETS", in_turn({name: partial(agent.act, obs) for name, agent in agents.items()}, rounds=3))


@computing_in(torch.float32)
@torch.no_grad()
def lending(model: MetaModel, dataset: Dataset) -> Figures:
    """The return of other libraries' planners on `model.guided`, in 10 in-range tasks: 64 plans of 4 steps"""
    trial, scores = trials(dataset, "iid", model.config.seed)[0], {}
    for task, context, seed in zip(trial.tasks, gather(trial)[0], trial.seeds(0), strict=True):
        dynamics = model.dynamics([model.infer(context)]).for_user(context)
        guided = model.guided(dynamics)
        torch.manual_seed(seed)
        planners = {
            "policy": lambda obs: [0.0] * len(model.world.domain.action_low),
            "pytorch-mppi": MPPI(guided, **LENT_MPPI).command,
        }
        for name, settings in LENT_OPTIMISERS.items():
            search = {"_target_": f"mbrl.planning.{name}Optimizer", "device": "cpu", "population_size": 64}
            config = PETS | {"planning_horizon": 4, "optimizer_cfg": search | {"num_iterations": 2} | settings}
            agent = create_trajectory_optim_agent_for_model(ModelEnv(guided), OmegaConf.create(config), 1)
            planners[f"mbrl-lib's {name}"] = agent.act
        for name, plan in planners.items():
            episodes = Simulators(trial.family, task[None]).episodes(partial(_lent, guided, plan), [seed])
            scores.setdefault(name, []).append(returns(episodes).item())
    return {name: Mean.of(some) for name, some in scores.items()}


def _lent(guided: GuidedDynamics, plan: Callable, obs: torch.Tensor) -> torch.Tensor:
    return guided.action(obs, plan(obs[0].numpy()))


def precision(model: MetaModel, dataset: Dataset) -> Figures:
    """The same weights in both precisions, in 10 in-range tasks"""
    figures = {}
    for name in ("bfloat16", "float32"):
        with computing_in(getattr(torch, name)):
            records = with_context(model, trials(dataset, "iid", model.config.seed)[0], ["guided"])
        figures[f"{name}, one-step error"] = Mean.of([record["error"] for record in records])
        figures[f"{name}, guided return"] = Mean.of([record["returns"]["guided"] for record in records])
    return figures
