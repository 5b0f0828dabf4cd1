"""How near the two learners come to the rate at which this machine multiplies matrices."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import count

import torch
from torch.utils.flop_counter import FlopCounterMode

from metamodel.adapt.context import no_context
from metamodel.adapt.imagination import ground_of
from metamodel.data.sampler import Sampler
from metamodel.meta_model import MetaModel
from metamodel.model.world import WorldModel
from metamodel.planners.learner import PolicyLearner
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
    works = {"the policy": _policy_update(model), "the ensemble": _model_update(model)}
    seconds = in_turn(works | {"mm": lambda: [x @ weight for _ in range(PRODUCTS)]}, rounds=5, calls=TURN_EVERY)
    peaks = [2e-9 * PRODUCTS * ROWS * width**2 / each for each in seconds["mm"]]
    figures = {"torch.mm, GFLOP/s": Figure.of(peaks)}
    for name, work in works.items():
        with FlopCounterMode(display=False) as counter:
            work()
        shares = [1e-7 * counter.get_total_flops() / s / peak for s, peak in zip(seconds[name], peaks, strict=True)]
        figures[f"{name}: ms an update"] = Figure.of([1e3 * each for each in seconds[name]])
        figures[f"{name}: % of that rate"] = Figure.of(shares)
    steps = settings.rollouts_for(model.world.domain.action_size) * settings.horizon
    return figures | {"the policy: imagined steps/s": Figure.of([steps / each for each in seconds["the policy"]])}


def _policy_update(model: MetaModel) -> Callable[[], object]:
    model.world.dynamics.net.reduced = model.world.rewards.net.reduced = False
    tasks, net, generator = [model.estimator.average_task], deepcopy(model.policy), torch_rng(0, device=model.device)
    dynamics, steps = model.dynamics(tasks), count(UPDATES // 10)
    ground = ground_of(dynamics, model.memory, no_context(model.world.domain), generator)
    update = partial(PolicyLearner(net, model.config.imagination).update, model.wired(tasks, net), dynamics, ground)
    return lambda: update(next(steps), UPDATES, generator)


def _model_update(model: MetaModel) -> Callable[[], object]:
    settings, generator = replace(model.config.model, precision="float32"), torch_rng(0, device=model.device)
    world = WorldModel(model.world.domain, model.world.structure, settings, torch_rng(0)).to(model.device)
    trainer, sampler, steps = Trainer(world, settings), Sampler(model.memory, settings.held_out), count()
    return torch.enable_grad()(lambda: trainer.step(unicorn_ss_loss(world, sampler, settings, generator), next(steps)))
