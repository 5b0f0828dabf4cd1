"""Jobs that score a user's agent in the tasks of a trial, with its contexts, its starts and its controls."""

import inspect
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from importlib import import_module
from statistics import fmean
from typing import Any

import numpy as np
import torch

from ..collect.checked_agent import users_action, users_call
from ..collect.simulators import Simulators
from ..data.logs import Transitions
from ..errors import MetamodelError
from ..methods.model_free import Trained
from ..model.task import OutOfDepthWarning
from .trials import Record, Trial

FIELDS = ("obs", "action", "reward", "next_obs", "terminated")


def find_agent(name: str) -> Callable[..., Any]:
    """The function `make(model, context)` that `module:make` names."""
    module, _, attribute = name.partition(":")
    if not (module and attribute) or module.endswith(".py") or not all(map(str.isidentifier, module.split("."))):
        raise MetamodelError(f"name the agent as `import` would find it, such as my_module:make, not {name}")
    try:
        make = getattr(import_module(module), attribute)
    except Exception as error:
        raise MetamodelError(f"cannot import {name}: {type(error).__name__}: {error}") from error
    if not _takes(make, 2):
        raise MetamodelError(f"{name} must be a function of two arguments, the model and the context")
    return make


def with_context(model: Trained, trial: Trial, name: str) -> list[Record]:
    """Each scored episode has an agent of its own. A task in which one fails has that `failure` as its record."""
    contexts, records = trial.contexts(Simulators(trial.family, trial.tasks)), list[Record]()
    wrong = [contexts[other] for other in trial.other_tasks()] or trial.stand_in_contexts()

    def score(place: int, context: Transitions | None) -> float:
        starts = (trial.seeds(repeat)[place] for repeat in range(model.config.evaluation.repeats))
        return fmean(
            _play(name, model, trial.part(place, place + 1), context, [x])[0].reward.sum().item() for x in starts
        )

    for place, context in enumerate(contexts):
        try:
            record = {"returns": {name: score(place, context)}, "context_steps": context.size}
            if trial.stand_in:
                record |= {"no_context_return": score(place, None), "wrong_context_return": score(place, wrong[place])}
        except MetamodelError as error:
            record = {"failure": f"{trial.condition}, task {trial.numbers[place]}: {error}"}
        records.append(record)
    return records


def few_shot(model: Trained, trial: Trial, name: str, episodes: int) -> list[Record]:
    """One agent, given no context, plays all the episodes in the trial's one task."""
    played = _play(name, model, trial, None, [trial.seeds(episode)[0] for episode in range(episodes + 1)])
    returns, lengths = [episode.reward.sum().item() for episode in played], [episode.size for episode in played]
    return [{"returns": returns, "lengths": lengths, "promised": [None] * len(played)}]


def _play(
    name: str, model: Trained, trial: Trial, context: Transitions | None, starts: Sequence[int]
) -> list[Transitions]:
    simulator, size = Simulators(trial.family, trial.tasks), trial.family.spaces[1].shape[0]
    given = {field: getattr(context, field).numpy().copy() for field in FIELDS} if context else {}
    with _seeded(starts[0]), warnings.catch_warnings():
        warnings.simplefilter("ignore", OutOfDepthWarning)  # most of these tasks are meant to be unfamiliar
        agent = users_call(name, find_agent(name), deepcopy(model), given)
        if not callable(getattr(agent, "act", None)):
            raise MetamodelError(f"{name} must return something with act(obs), not {type(agent).__name__}")
        reset, observe = getattr(agent, "reset", None), getattr(agent, "observe", None)
        count = len(FIELDS) if _takes(observe, len(FIELDS)) else len(FIELDS) - 1

        def act(_: torch.Tensor) -> torch.Tensor:
            return users_action(f"{name}'s act", agent.act, simulator.obs[0], size)[None]

        def show(step: Transitions, _: np.ndarray) -> None:
            if observe:
                values = (column[0].numpy().copy() if column.ndim > 1 else column.item() for column in step[:count])
                users_call(f"{name}'s observe", observe, *values)

        played = []
        for start in starts:
            if reset:
                users_call(f"{name}'s reset", reset)
            played += simulator.episodes(act, [start], show)
    return played


def _takes(function: Any, count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError):
        return False
    return True


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """The global generators, so that an agent that draws from them gives the same result on any worker."""
    pythons, numpys = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
