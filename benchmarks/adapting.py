"""How a trained model copes with physics that training never showed, and what that costs."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from statistics import fmean, median
from time import perf_counter

import torch
from torch import Tensor

from metamodel.adapt.agent import AdaptiveAgent
from metamodel.collect.dataset import Dataset
from metamodel.collect.simulators import Simulators, random_actions, returns
from metamodel.config_files import overlay
from metamodel.data.logs import Transitions
from metamodel.envs import with_motor_fault
from metamodel.eval.agents import Ready, side_by_side
from metamodel.eval.protocol import conditions_of, trials
from metamodel.eval.quality import band_stretches, one_step_error
from metamodel.eval.trials import CONTEXT_LENGTHS, Trial, gather, play
from metamodel.meta_model import MetaModel
from metamodel.model.task import TaskEstimate
from metamodel.seeds import torch_rng

from .timing import Figure, Figures, Mean, in_turn

CHANGE_AT, CALM_EPISODES, TIMED_STEPS = 50, 5, 5000


@torch.no_grad()
def faults(model: MetaModel, dataset: Dataset) -> Figures:
    """The default agent with one motor at fault, in 10 in-range tasks, given one episode and no `learn`"""
    healthy, figures = _trial(model, dataset, "behavior_ood"), {}
    kinds = {"healthy": [{}]} | {
        name: [{motor: gain} for motor in range(model.world.domain.action_size)]
        for name, gain in (("reversed", -1.0), ("at 0.4", 0.4))
    }
    for kind, each in kinds.items():
        warned = []
        for gains in each:
            trial = replace(healthy, family=with_motor_fault(healthy.family, gains))
            contexts, name = gather(trial)[0], " ".join([*(f"motor {motor}" for motor in gains), kind])
            estimates, blank = [*map(model.infer, contexts)], model.infer(contexts[0].rows(slice(0)))
            warned += [100.0 * estimate.novelty.out_of_depth for estimate in estimates]
            figures[f"{name}: return"] = Mean.of(_returns(model, trial, estimates).tolist())
            figures[f"{name}: with no context"] = Mean.of(_returns(model, trial, [blank] * len(contexts)).tolist())
        figures[f"{kind}: % warned"] = Mean.of(warned)
    return figures


@torch.no_grad()
def predicting(model: MetaModel, dataset: Dataset) -> Figures:
    """One-step error on another episode by rows of context (4 tasks); and bands and random actions (10 tasks)"""
    plain = replace(model, config=overlay(model.config, {"adapt": {"correct": False}}))
    in_range, found = _trial(model, dataset, "behavior_ood"), defaultdict(list)
    sets = {name: _trial(model, dataset, name) for name in conditions_of(dataset)[1:]}
    faulty = replace(in_range, family=with_motor_fault(in_range.family, {0: -1.0}))
    for name, trial in (sets | {"motor 0 reversed": faulty}).items():
        contexts, probes = gather(trial)
        for (context, probe), rows in product(zip(trial.long_contexts(), probes, strict=False), CONTEXT_LENGTHS[2:]):
            for label, each in (("corrected", model), ("z alone", plain)):
                found[f"{name}, {rows} rows: {label}"].append(_error(each, context.rows(slice(rows)), probe))
        for context, probe in zip(contexts, probes, strict=True):
            inside = band_stretches(model.dynamics([model.infer(context)]), probe)[-1] <= 1
            found[f"{name}: % in the 90% band at 20 steps"].append(100 * inside.float().mean().item())
    simulators, act = Simulators(in_range.family, in_range.tasks), random_actions(in_range.family, torch_rng(0))
    contexts, probes = (simulators.episodes(act, in_range.seeds(each)) for each in ("context", "probe"))
    for label, given in (("right", contexts), ("wrong", [*contexts[1:], contexts[0]])):
        found[f"random actions: {label} context"] = [*map(partial(_error, model), given, probes)]
    return {name: Mean.of(values) for name, values in found.items()}


@torch.no_grad()
def changing(model: MetaModel, dataset: Dataset) -> Figures:
    """An observing agent in 10 in-range tasks: for 5 episodes with no fault, and when motor 0 reverses at step 50"""
    trial, episodes = _trial(model, dataset, "behavior_ood"), range(CALM_EPISODES)
    contexts, found = gather(trial)[0], defaultdict(list)
    model = replace(model, config=overlay(model.config, {"adapt": {"dyna_updates": 0}}))
    faulty = with_motor_fault(trial.family, {0: -1.0}, CHANGE_AT)
    for task, context, seed in zip(trial.tasks, contexts, trial.seeds(0), strict=True):
        agent, simulators = _observing(model, context, seed), Simulators(trial.family, task[None])
        calm = [play(agent, simulators, [seed + episode])[0] for episode in episodes]
        found["false alarms in 10,000 steps"].append(1e4 * len(agent.changes) / agent.counts.seen)
        agent = _observing(model, context, seed)
        (episode,) = play(agent, Simulators(faulty, task[None]), [seed])
        delays = [step - CHANGE_AT for step in agent.changes if step > CHANGE_AT][:1]
        found["% of faults noticed"].append(100.0 * len(delays))
        found["steps until noticed"] += delays
        for name, rows in (("no fault", calm[0]), ("the fault", episode)):
            found[f"reward a step over the last 20, with {name}"].append(rows.reward[-20:].mean().item())
    return {name: Mean.of(values) for name, values in found.items() if values}


@torch.no_grad()
def costing(model: MetaModel, dataset: Dataset) -> Figures:
    """On one thread: `condition` on 200 rows; 5,000 steps, with a motor reversed half way; and then `learn`"""
    torch.set_num_threads(1)
    trial, found = _trial(model, dataset, "behavior_ood"), defaultdict(list)
    context = gather(trial)[0][0]
    found["condition, s"] = in_turn({"": partial(model.condition, *context[:4])}, rounds=5)[""]
    families = trial.family, with_motor_fault(trial.family, {0: -1.0})
    for task, seed in zip(trial.tasks[:3], trial.seeds(0), strict=False):
        agent, acting, observing = _observing(model, context.rows(slice(0)), seed), [], []
        for episode in range(TIMED_STEPS // trial.family.episode_steps):
            simulators = Simulators(families[2 * len(acting) >= TIMED_STEPS], task[None])
            act, observe = _timed(agent.act, acting), _timed(agent.record, observing)
            simulators.episodes(lambda obs, act=act: torch.from_numpy(act(obs)), [seed + episode], observe)
        both = [first + second for first, second in zip(acting, observing, strict=True)]
        found["act, ms"].append(1e3 * median(acting))
        found["act and observe, ms on average"].append(1e3 * fmean(both))
        found["act and observe, ms at most"].append(1e3 * max(both))
    _timed(agent.learn, found["learn, s"])()
    return {name: Figure.of(values) for name, values in found.items()}


def _timed(work: Callable, seconds: list[float]) -> Callable:
    def timed(*given: object) -> object:
        start, result = perf_counter(), work(*given)
        seconds.append(perf_counter() - start)
        return result

    return timed


def _trial(model: MetaModel, dataset: Dataset, condition: str) -> Trial:
    return trials(dataset, condition, model.config.seed)[0]


def _returns(model: MetaModel, trial: Trial, estimates: Sequence[TaskEstimate]) -> Tensor:
    agent = side_by_side(model, model.default_planner, [Ready.offline(model, each) for each in estimates], trial.seed)
    return returns(play(agent, Simulators(trial.family, trial.tasks), trial.seeds(0)))


def _observing(model: MetaModel, context: Transitions, seed: int) -> AdaptiveAgent:
    return AdaptiveAgent(model, model.infer(context), context, None, seed, quiet=True)


def _error(model: MetaModel, context: Transitions, probe: Transitions) -> float:
    return one_step_error(model.dynamics([model.infer(context)]), probe)
