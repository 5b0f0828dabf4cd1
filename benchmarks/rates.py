"""How near the two learners come to the rate at which this machine multiplies matrices."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import count

import torch
from torch.utils.flop_counter import FlopCounterMode

from metamodel.adapt.context import no_context
from metamodel.adapt.imagination import ImaginedTask
from metamodel.data.sampler import Sampler
from metamodel.meta_model import MetaModel
from metamodel.model.reward import Objective
from metamodel.model.world import WorldModel
from metamodel.planners.learner import PolicyLearner
from metamodel.planners.networks import in_float32
from metamodel.planners.soap import TURN_EVERY
from metamodel.seeds import torch_rng
from metamodel.train.model import Trainer, unicorn_ss_loss

from .timing import Figure, Figures, in_turn

ROWS, PRODUCTS = 512, 50  # of the reference
UPDATES = 1000  # that the learner is told it has; it is timed after the first tenth, in which the actor rests


@torch.no_grad()
def rates(model: MetaModel) -> Figures:
    """Updates on one thread in float32, and their products' rate beside `torch.mm`'s on 512 x 128 x 128"""
    torch.set_num_threads(1)
    settings, width = model.config.imagination, model.config.model.width
    x, weight = (torch.randn(rows, width, device=model.device) for rows in (ROWS, width))
    works = {"the policy": in_float32()(_policy_update(model)), "the ensemble": _model_update(model)}
    others = {"reduced": _policy_update(model), "mm": lambda: [x @ weight for _ in range(PRODUCTS)]}
    seconds = in_turn(works | others, rounds=5, calls=TURN_EVERY)
    peaks = [2e-9 * PRODUCTS * ROWS * width**2 / each for each in seconds["mm"]]
    figures = {"torch.mm, GFLOP/s": Figure.of(peaks)}
    for name, work in works.items():
        with FlopCounterMode(display=False) as counter:
            work()
        shares = [1e-7 * counter.get_total_flops() / s / peak for s, peak in zip(seconds[name], peaks, strict=True)]
        figures[f"{name}: ms an update"] = Figure.of([1e3 * each for each in seconds[name]])
        figures[f"{name}: % of that rate"] = Figure.of(shares)
    steps = settings.rollouts_for(model.world.domain.action_size) * settings.horizon
    for name, label in (("the policy", "imagined steps/s"), ("reduced", "the same, with bfloat16 where it is native")):
        figures[f"the policy: {label}"] = Figure.of([steps / each for each in seconds[name]])
    return figures


def _policy_update(model: MetaModel) -> Callable[[], object]:
    task = ImaginedTask(model, model.estimator.average_task, no_context(model.world.domain), Objective())
    net, steps, generator = deepcopy(model.policy), count(UPDATES // 10), torch_rng(0, device=model.device)
    learner = PolicyLearner(net, model.config.imagination, task.starts, task.worst)
    update = partial(learner.update, task.policy(net), task.dynamics)
    return lambda: update(next(steps), UPDATES, generator)


def _model_update(model: MetaModel) -> Callable[[], object]:
    settings, generator = replace(model.config.model, precision="float32"), torch_rng(0, device=model.device)
    world = WorldModel(model.world.domain, model.world.structure, settings, torch_rng(0)).to(model.device)
    trainer, sampler, steps = Trainer(world, settings), Sampler(model.memory, settings.held_out), count()
    return torch.enable_grad()(lambda: trainer.step(unicorn_ss_loss(world, sampler, settings, generator), next(steps)))
