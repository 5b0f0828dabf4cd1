"""Jobs for the workers: try the model in a few real tasks. Each is seeded by (run, condition, task, episode)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
import torch

from ..adapt.agent import AdaptiveAgent
from ..adapt.context import Observer, no_context
from ..collect.behaviour import Checkpoint, Told, behave
from ..collect.simulators import Act, Simulators, returns
from ..config import Planner
from ..data.logs import Transitions
from ..envs import Family
from ..eval import quality
from ..meta_model import MetaModel
from ..methods.model_free import Trained
from ..model.task import TaskEstimate
from ..planners.actor_critic import ActorCritic
from ..planners.policy import Agent
from ..seeds import numpy_rng, seed_for, torch_rng
from .agents import Ready, for_simulators, prepared, promised_return, side_by_side

Record = dict[str, Any]  # one task's results, ready for JSON
PLOTTED_STEPS = 40
CONTEXT_LENGTHS, CURVE_TASKS = (0, 10, 50, 200, 1000), 4  # of each batch, for the error against the context's length


@dataclass(frozen=True)
class Trial:
    """Tasks that are planned for in one batch, and the policies that can gather a context in them."""

    seed: int
    condition: str
    family: Family
    numbers: range  # the tasks' places in their set
    told: Told
    own_policies: Sequence[Checkpoint]
    """Earliest first. The last one also plays the episode on which the model's error is measured."""
    training_policies: Sequence[Checkpoint]
    training: Told
    stand_in: "Trial | None" = None
    """Given if controls are wanted: in-range tasks, for the wrong contexts of tasks that are all the same."""

    @property
    def tasks(self) -> np.ndarray:
        return self.told.tasks

    def seeds(self, episode: object) -> list[int]:
        # `iid` and `behavior_ood` share their start states, so they differ by the context alone.
        return [seed_for(self.seed, self.condition.startswith("task_ood"), number, episode) for number in self.numbers]

    def behaviour(self, simulators: Simulators, purpose: str) -> Act:
        generator, count = torch_rng(self.seed, self.condition, self.numbers, purpose), len(self.tasks)
        nets, told = self.own_policies, self.told
        if self.condition != "iid":
            others = torch.randint(len(self.training.tasks), (count,), generator=generator)
            nets, told = self.training_policies, self.training.rows(others.numpy())
        return behave(simulators, nets, torch.randint(len(nets), (count,), generator=generator), told, generator)

    def contexts(self, simulators: Simulators) -> list[Transitions]:
        return simulators.episodes(self.behaviour(simulators, "context"), self.seeds("context"))

    def long_contexts(self) -> list[Transitions]:
        """Several episodes in each of the first few tasks, all by one policy."""
        first = replace(self.part(0, CURVE_TASKS), numbers=self.numbers)
        length, rng = min(CONTEXT_LENGTHS[-1], 5 * self.family.episode_steps), numpy_rng(*self.seeds("long context"))
        simulators = Simulators(self.family, first.tasks)
        rows = simulators.run(first.behaviour(simulators, "long context"), length, rng)
        return [rows.rows(task) for task in range(len(first.tasks))]

    def part(self, start: int, stop: int) -> "Trial":
        some = slice(start, stop)
        return replace(self, numbers=self.numbers[some], told=self.told.rows(some))

    def other_tasks(self) -> list[int]:
        """For each task, the next one that differs from it. None if all are the same."""
        count, differs = len(self.tasks), (self.tasks[:, None] != self.tasks).any(-1)
        return [int(i + np.roll(row, -i).argmax()) % count for i, row in enumerate(differs)] if differs.any() else []

    def stand_in_contexts(self) -> list[Transitions]:
        """One for each task, or none if no controls are wanted."""
        in_range = self.stand_in.contexts(Simulators(self.family, self.stand_in.tasks)) if self.stand_in else []
        return (in_range * len(self.tasks))[: len(self.tasks)]

    def probes(self, simulators: Simulators) -> list[Transitions]:
        last = torch.full((len(self.tasks),), len(self.own_policies) - 1)
        act = behave(simulators, self.own_policies, last, self.told, torch_rng(self.seed, self.numbers, "probe"))
        return simulators.episodes(act, self.seeds("probe"))


def gather(trial: Trial) -> tuple[list[Transitions], list[Transitions]]:
    simulators = Simulators(trial.family, trial.tasks)
    return trial.contexts(simulators), trial.probes(simulators)


def as_states(model: Trained, episodes: Sequence[Transitions]) -> list[Transitions]:
    return [*map(model.world.domain.layout.states, episodes)] if isinstance(model, MetaModel) else [*episodes]


@torch.no_grad()
def with_context(model: Trained, trial: Trial, planners: Sequence[Planner]) -> list[Record]:
    simulators, seed = Simulators(trial.family, trial.tasks), seed_for(trial.seed, trial.numbers)
    contexts = as_states(model, trial.contexts(simulators))
    records: list[Record] = [{"z": model.encode(each).tolist(), "context_steps": each.size} for each in contexts]

    def adapted(contexts: Sequence[Transitions]) -> tuple[list[Any], list[TaskEstimate]]:
        """For each task, what its agent is made from; and the estimate that `condition` gives."""
        if not isinstance(model, MetaModel):
            return list(contexts), []
        estimates = [*map(model.infer, contexts)]
        if trial.condition == "validation":
            return [Ready.offline(model, estimate) for estimate in estimates], estimates
        return [*map(partial(prepared, model), estimates, contexts, trial.seeds("adapt"))], estimates

    def scores(planner: Planner, given: Sequence[Any]) -> list[float]:
        if isinstance(model, MetaModel):
            agent = side_by_side(model, planner, given, seed)
        else:
            agent = model.backbone.agent(given)
        repeats = range(model.config.evaluation.repeats)
        return torch.stack([returns(play(agent, simulators, trial.seeds(each))) for each in repeats]).mean(0).tolist()

    (right, estimates), others = adapted(contexts), trial.other_tasks()
    wrong, played = [right[other] for other in others], {name: scores(name, right) for name in planners}
    wrong_estimates = [estimates[other] for other in others] if estimates else []
    if trial.stand_in and model.default_planner in planners:
        if not wrong:
            wrong, wrong_estimates = adapted(as_states(model, trial.stand_in_contexts()))
        controls = {"no_context": adapted([context.rows(slice(0)) for context in contexts])[0], "wrong_context": wrong}
        for name, given in controls.items():
            for record, score in zip(records, scores(model.default_planner, given), strict=True):
                record[f"{name}_return"] = score
    for record, own in zip(records, zip(*played.values(), strict=True), strict=True):
        record["returns"] = dict(zip(played, own, strict=True))
    if isinstance(model, MetaModel) and trial.condition != "validation":
        for record, known, context in zip(records, right, contexts, strict=True):
            record["promised_return"] = promised_return(known, context, trial.family.episode_steps, seed)
        probes, long_contexts = as_states(model, trial.probes(simulators)), as_states(model, trial.long_contexts())
        measured = model_records(model, estimates, wrong_estimates, probes, long_contexts)
        records = [record | more for record, more in zip(records, measured, strict=True)]
    return records


@torch.no_grad()
def with_policies(shared: tuple[MetaModel, Sequence[ActorCritic]], trial: Trial) -> list[Record]:
    """The returns of each of some policies, with no planning."""
    (model, nets), simulators = shared, Simulators(trial.family, trial.tasks)
    estimates = [*map(model.infer, as_states(model, trial.contexts(simulators)))]
    agents = (for_simulators(model, model.wired(estimates, net)) for net in nets)
    played = [returns(play(agent, simulators, trial.seeds("policies"))).tolist() for agent in agents]
    return [{"returns": own} for own in zip(*played, strict=True)]


@torch.no_grad()
def few_shot(model: Trained, trial: Trial, episodes: int) -> list[Record]:
    """The return and the length of the first episode, played with no context, and of `episodes` more. With a model,
    the trial has one task, and each later episode also has the return that the model promised for it."""
    simulators, seed = Simulators(trial.family, trial.tasks), seed_for(trial.seed, trial.numbers)
    agent = observer(model, len(trial.tasks), seed)
    played, promised = [], []
    for episode in range(episodes + 1):
        played.append(play(agent, simulators, trial.seeds(episode)))
        promised.append(agent.promised_return if isinstance(agent, AdaptiveAgent) else None)
    return [
        {"returns": returns(own).tolist(), "lengths": [episode.size for episode in own], "promised": promised}
        for own in zip(*played, strict=True)
    ]


def observer(model: Trained, tasks: int, seed: int, planner: Planner | None = None) -> Observer:
    """An agent that gathers its own context. With a model, it has one task."""
    if not isinstance(model, MetaModel):
        return model.online_agent(tasks, seed)
    return AdaptiveAgent(model, model.estimator.average_task, no_context(model.world.domain), planner, seed, quiet=True)


def play(agent: Agent, simulators: Simulators, seeds: Sequence[int], observes: bool = True) -> list[Transitions]:
    agent.reset()
    observe = agent.record if observes and isinstance(agent, Observer) else None
    return simulators.episodes(lambda _: torch.from_numpy(agent.act(simulators.obs)), seeds, observe)


def model_records(
    model: MetaModel,
    estimates: Sequence[TaskEstimate],
    wrong: Sequence[TaskEstimate],
    probes: Sequence[Transitions],
    long_contexts: Sequence[Transitions],
) -> list[Record]:
    """How well each estimate predicts its probe episode. `wrong` and `long_contexts` may be shorter."""
    records = []
    for estimate, other, probe, context in zip_longest(estimates, wrong, probes, long_contexts):
        dynamics, steps = model.dynamics([estimate]), min(PLOTTED_STEPS, probe.size)
        predicted, true = quality.open_loop(dynamics, probe, torch.tensor([(probe.size - steps) // 2]), steps)
        records.append(
            {
                "coordinates": estimate.unmirrored.tolist(),
                **{f"novelty_{name}": value for name, value in estimate.novelty._asdict().items()},
                "error": quality.one_step_error(dynamics, probe),
                "median_error": quality.median_error(dynamics, probe),
                "wrong_context_error": quality.one_step_error(model.dynamics([other]), probe) if other else None,
                "context_errors": _context_errors(model, context, probe) if context else {},
                "multi_step_errors": quality.multi_step_errors(dynamics, probe),
                "coverage_90": quality.coverage(dynamics, probe),
                "rollout": {"predicted": predicted[0].tolist(), "true": true[0].tolist()},
            }
        )
    return records


def _context_errors(model: MetaModel, context: Transitions, probe: Transitions) -> dict[str, float]:
    """By the number of the context's first rows that the model is given."""
    return {
        str(length): quality.one_step_error(model.dynamics([model.infer(context.rows(slice(length)))]), probe)
        for length in CONTEXT_LENGTHS
        if length <= context.size
    }
