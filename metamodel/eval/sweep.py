"""A sweep: the model and its planner in tasks that differ from a baseline task in one parameter each."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch

from ..collect.benchmark import Benchmark
from ..collect.simulators import Simulators, action_bounds, random_actions, returns
from ..config import Planner
from ..data.logs import Transitions
from ..envs import Family
from ..envs.sweeps import Line, baseline_value, sweep_line
from ..envs.tasks import named_task
from ..errors import MetamodelError
from ..meta_model import MetaModel
from ..methods.model_free import Trained
from ..model.task import TaskEstimate
from ..planners.policy import Agent
from ..seeds import seed_for, torch_rng
from ..train.rounds import Journal
from ..workers import Workers
from .agents import Ready, side_by_side
from .jobs import Call, outcomes
from .quality import median_error, one_step_error
from .trials import Record, as_states, observer, play

Sweep = dict[str, Any]  # what `sweep.json` holds
CONTEXT_NOISE = 0.3  # on a context's actions, in half ranges


@dataclass(frozen=True)
class Request:
    planner: Planner
    points: int
    """About how many values of each parameter."""
    repeats: int
    """Scored episodes at each value."""
    episodes: int = 0
    """That an agent learns from, for one more curve."""
    vary: Mapping[str, tuple[float, float] | None] = field(default_factory=dict)
    """The parameters, each with its ends or with none. All of them, if it is empty."""
    shares_context: bool = False
    """The scored episodes at a value have one context, and not one each. Inferring the task is most of the work."""

    def lines(self, benchmark: Benchmark) -> dict[str, Line]:
        vary = self.vary or dict.fromkeys(benchmark.family.parameters)
        return {name: sweep_line(benchmark.family, benchmark.split, name, self.points, vary[name]) for name in vary}


def sweep(
    run: Journal, model: Trained, benchmark: Benchmark, request: Request, workers: Workers, key: str = ""
) -> Sweep:
    """One job a task. A task that fails has its `failure` in place of its measures."""
    family, split, lines = benchmark.family, benchmark.split, request.lines(benchmark)
    baseline = {name: baseline_value(each, split.train[name]) for name, each in family.parameters.items()}

    def job_name(name: str, value: float) -> str:
        return "the baseline task" if value == baseline[name] else f"{name} = {value:.9g}"

    tasks = {"the baseline task": baseline}
    tasks |= {job_name(name, x): baseline | {name: x} for name, line in lines.items() for x in line.values}
    calls: dict[str, Call] = {
        name: (measure, family, named_task(family, split, task), request) for name, task in tasks.items()
    }
    found = outcomes(run, "sweep", (key, model.config, request), model, calls, workers)
    records = {name: {"failure": str(x)} if isinstance(x, MetamodelError) else x[0] for name, x in found.items()}
    return {
        "env": model.config.env,
        "request": asdict(request),
        "baseline": {"task": baseline, **records["the baseline task"]},
        "parameters": {
            name: {
                "trained": line.trained,
                "is_log": line.is_log,
                "points": [
                    {"value": x, "in_range": line.in_range(x), **records[job_name(name, x)]} for x in line.values
                ],
            }
            for name, line in lines.items()
        },
    }


@torch.no_grad()
def measure(model: Trained, family: Family, task: np.ndarray, request: Request) -> list[Record]:
    """The task's record, in which each measure has one value an episode. All agents and tasks share their starts."""
    simulators, seed = Simulators(family, np.tile(task, (request.repeats, 1))), seed_for(model.config.seed, "sweep")
    starts = [seed_for(seed, repeat) for repeat in range(request.repeats)]

    def agent(contexts: Sequence[Transitions]) -> tuple[Agent, list[TaskEstimate]]:
        """Of one context for each simulator, or one for them all."""
        copies = request.repeats // len(contexts)
        if not isinstance(model, MetaModel):
            return model.backbone.agent([*contexts] * copies), []
        estimates = [*map(model.infer, contexts)] * copies
        return side_by_side(model, request.planner, [Ready.offline(model, x) for x in estimates], seed), estimates

    random = simulators.episodes(random_actions(family, torch_rng(seed)), starts)
    untold = agent([as_states(model, random)[0].rows(slice(0))])[0]
    blind, contexts = play(untold, simulators, starts), _explore(untold, simulators, seed)
    told, estimates = agent(as_states(model, contexts[:1] if request.shares_context else contexts))
    played = play(told, simulators, starts)
    record = _model_measures(model, family, estimates, played) if isinstance(model, MetaModel) else {}
    agents = {"return": played, "no_context_return": blind, "random_return": random}
    if request.episodes:
        agents["learned_return"] = _after_learning(model, Simulators(family, task[None]), request, seed, starts)
    record |= {name: returns(episodes).tolist() for name, episodes in agents.items()}
    record["terminated"] = [bool(episode.terminated[-1]) for episode in played]
    if family.defines("has_fallen"):
        record["fall_step"] = [_first_fall(family, episode) for episode in played]
        record["fallen"] = [1 - step / family.episode_steps if step else 0 for step in record["fall_step"]]
    return [record]


def _explore(agent: Agent, simulators: Simulators, seed: int) -> list[Transitions]:
    """With noise, as in the logs: a policy that settles in one place shows little of its task."""
    (low, high), generator = action_bounds(simulators.family), torch_rng(seed, "context")

    def act(_: torch.Tensor) -> torch.Tensor:
        meant = torch.from_numpy(agent.act(simulators.obs))
        return meant + CONTEXT_NOISE * (high - low) / 2 * torch.randn(meant.shape, generator=generator)

    agent.reset()
    return simulators.episodes(act, [seed_for(seed, "context", place) for place in range(len(simulators.tasks))])


def _model_measures(
    model: MetaModel, family: Family, estimates: Sequence[TaskEstimate], played: Sequence[Transitions]
) -> Record:
    """Errors stop at a fall: those that follow it would blame the model for where the policy has gone."""
    pairs = [
        (model.dynamics([estimate]), states.rows(slice(_first_fall(family, episode))))
        for estimate, episode, states in zip(estimates, played, as_states(model, played), strict=True)
    ]
    return {
        "error": [one_step_error(*pair) for pair in pairs],
        "median_error": [median_error(*pair) for pair in pairs],
        "novelty": [estimate.novelty.score for estimate in estimates],
    }


def _after_learning(
    model: Trained, simulator: Simulators, request: Request, seed: int, starts: Sequence[int]
) -> list[Transitions]:
    """It observes only the episodes that it learns from, so all the scored ones are by the same agent."""
    agent = observer(model, 1, seed, request.planner)
    for episode in range(request.episodes):
        play(agent, simulator, [seed_for(seed, "learning", episode)])
    return [play(agent, simulator, [start], observes=False)[0] for start in starts]


def _first_fall(family: Family, episode: Transitions) -> int | None:
    """The number of steps up to and with it."""
    fallen = np.flatnonzero(family.has_fallen(episode.next_obs.numpy().copy()))
    return int(fallen[0]) + 1 if len(fallen) else None
