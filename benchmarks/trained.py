"""What needs a trained run: decisions beside PETS, other libraries' planners, bfloat16, and Ray's scaling."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from mbrl.planning import create_trajectory_optim_agent_for_model
from omegaconf import OmegaConf

from metamodel.adapt.guided import GuidedDynamics
from metamodel.adapters.mbrl import ModelEnv
from metamodel.adapters.pytorch_mppi import MPPI
from metamodel.collect.dataset import Dataset
from metamodel.collect.simulators import Simulators, returns
from metamodel.config_files import overlay
from metamodel.eval.protocol import evaluate, trials
from metamodel.eval.trials import Trial, gather, with_context
from metamodel.meta_model import MetaModel
from metamodel.run.folder import Run
from metamodel.workers import open_workers

from .timing import Figure, Figures, Mean, beside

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
LENT_MPPI = {"num_samples": 64, "horizon": 4, "lambda_": 0.03}
LENT_CEM = {"elite_ratio": 0.1, "alpha": 0.1, "return_mean_elites": True}
LENT_OPTIMISERS = {
    "CEM": LENT_CEM,
    "ICEM": LENT_CEM | {"population_decay_factor": 1.25, "colored_noise_exponent": 2.0, "keep_elite_frac": 0.3},
    "MPPI": {"num_iterations": 1, "gamma": 5.0, "sigma": 0.01, "beta": 0.9},
}
PETS_TASKS = 3  # an episode takes it minutes


@torch.no_grad()
def deciding(model: MetaModel, dataset: Dataset) -> Figures:
    """One decision, and the return of one episode in each of 3 in-range tasks, beside PETS on our model"""
    trial = trials(dataset, "iid", model.config.seed)[0]
    seconds: dict[str, list[float]] = {}
    scores: dict[str, list[float]] = {}
    for task, context, seed in zip(trial.tasks[:PETS_TASKS], gather(trial)[0], trial.seeds(0), strict=False):
        dynamics = model.dynamics([model.infer(context)])
        torch.manual_seed(seed)
        pets = create_trajectory_optim_agent_for_model(ModelEnv(dynamics), OmegaConf.create(PETS), PETS_PARTICLES)
        for name, agent in {"PETS": pets, model.default_planner: model.agent(dynamics)}.items():
            taken: list[float] = []

            def act(obs: torch.Tensor, agent=agent, taken=taken) -> torch.Tensor:
                start, action = time.perf_counter(), agent.act(obs[0].numpy())
                taken.append(time.perf_counter() - start)
                return torch.tensor(action[None], dtype=torch.float32)

            scores.setdefault(name, []).append(
                returns(Simulators(trial.family, task[None]).episodes(act, [seed])).item()
            )
            seconds.setdefault(name, []).append(median(taken))
    return beside("PETS", seconds) | {f"{name}, return": Figure.of(some) for name, some in scores.items()}


@torch.no_grad()
def lending(model: MetaModel, dataset: Dataset) -> Figures:
    """The return of other libraries' planners on `model.guided`, in 10 in-range tasks: 64 plans of 4 steps"""
    trial, scores = trials(dataset, "iid", model.config.seed)[0], {}
    for task, context, seed in zip(trial.tasks, gather(trial)[0], trial.seeds(0), strict=True):
        dynamics = model.dynamics([model.infer(context)])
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
    """The same weights in both precisions: means over the 20 in-range tasks, for each of 3 evaluation seeds"""
    means: dict[str, list[float]] = {}
    for name in ("bfloat16", "float32"):
        for seed in range(3):
            # Forced, so that a CPU without native bfloat16 emulates it.
            with patch("metamodel.planners.networks.fast_dtype", return_value=getattr(torch, name)):
                records = [r for trial in trials(dataset, "iid", seed) for r in with_context(model, trial, ["guided"])]
            measures = {
                "one-step error": [record["error"] for record in records],
                "20-step error": [record["multi_step_errors"][-1] for record in records],
                "guided return": [record["returns"]["guided"] for record in records],
            }
            for measure, values in measures.items():
                means.setdefault(f"{name}, {measure}", []).append(fmean(values))
    return {name: Figure.of(values) for name, values in means.items()}


def spreading(model: MetaModel, dataset: Dataset) -> Figures:
    """Evaluation of the default planner under all conditions, on Ray workers that have started"""
    config = overlay(model.config, {"evaluation": {"few_shot": False, "episodes": 0}})
    model, seconds = replace(model, config=config), {"1 worker": [], "2 workers": []}
    trial = trials(dataset, "validation", config.seed)[0]
    for _ in range(3):
        for count, taken in enumerate(seconds.values(), start=1):
            with open_workers(count) as workers, TemporaryDirectory() as meeting:
                for index in range(count):
                    workers.submit(f"start {index}", _warm_up, model, trial, Path(meeting) / str(index), count)
                list(workers.results())
                with TemporaryDirectory() as folder:
                    start = time.perf_counter()
                    evaluate(Run(Path(folder), config, quiet=True), model, dataset, workers, [model.default_planner])
                    taken.append(time.perf_counter() - start)
    return beside("1 worker", seconds)


def _warm_up(model: MetaModel, trial: Trial, mark: Path, count: int) -> None:
    """Imports and first calls. It waits for the other such jobs, or one worker might take them all."""
    with_context(model, trial, ["policy"])
    mark.touch()
    while len([*mark.parent.iterdir()]) < count:
        time.sleep(0.05)
