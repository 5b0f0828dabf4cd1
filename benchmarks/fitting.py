"""A race to one held-out error: our trainer and mbrl-lib's, on the hopper's logs, with ensembles of one size."""

from dataclasses import replace
from time import perf_counter

import torch
from mbrl.models import ModelTrainer
from mbrl.types import TransitionBatch
from mbrl.util.replay_buffer import BootstrapIterator

from metamodel.collect.dataset import Dataset
from metamodel.data.logs import Transitions
from metamodel.data.sampler import Sampler
from metamodel.meta_model import MetaModel
from metamodel.model.world import WorldModel
from metamodel.seeds import torch_rng
from metamodel.train.model import Trainer, unicorn_ss_loss

from .ensemble import PEER, peer_model
from .timing import Figure, Figures

EPOCHS, EPOCH_ROWS, BATCH, CHECK_EVERY = 30, 500, 256, 100  # rows of each task, drawn afresh for each epoch


def fitting(model: MetaModel, dataset: Dataset) -> Figures:
    """Time to the least held-out error that mbrl-lib's trainer reaches in 30 passes over 100,000 rows; one run each"""
    settings = replace(model.config.model, precision="float32")
    domain, generator = model.world.domain, torch_rng("fitting")
    sampler, tasks = Sampler(dataset.logs, settings.held_out), torch.arange(dataset.logs.task_count)
    held_out = sampler.held_out_rows(tasks, 10 * settings.members, generator)  # mbrl-lib needs a multiple of them
    contexts = sampler.rows(tasks, 128, generator)

    def error(change: torch.Tensor) -> float:
        return ((change - (held_out.next_obs - held_out.obs)) / domain.change.std).square().mean().item()

    peer, seconds, curve = peer_model("expectation", torch.device("cpu"), settings), 0.0, []
    trainer, inputs = ModelTrainer(peer, optim_lr=1e-3), _batch(held_out)
    for _ in range(EPOCHS):
        start, rows = perf_counter(), _batch(sampler.rows(tasks, EPOCH_ROWS, generator))
        if not curve:
            peer.update_normalizer(rows)
        trainer.train(BootstrapIterator(rows, BATCH, settings.members), num_epochs=1, silent=True, evaluate=False)
        seconds += perf_counter() - start
        change = peer.get_output_and_targets(inputs)[0][0][:, :-1]
        curve.append((error(change.view_as(held_out.obs)), seconds))
    goal, theirs = min(curve)

    world, ours = WorldModel(domain, model.world.structure, settings, generator), 0.0
    learner = Trainer(world, settings)
    for first in range(0, settings.updates, CHECK_EVERY):
        start = perf_counter()
        for step in range(first, first + CHECK_EVERY):
            learner.step(unicorn_ss_loss(world, sampler, settings, generator), step)
        ours += perf_counter() - start
        with torch.no_grad():
            change = (
                world.at(world.encode(contexts)).step(held_out.obs[None], held_out.action[None]).change.mean.mean(0)
            )
        if (reached := error(domain.change.restore(change))) <= goal:
            break
    figures = {f"{PEER}, error": goal, "ours, error": reached, f"{PEER}, s": theirs, "ours, s": ours}
    return {name: Figure.of([value]) for name, value in (figures | {f"ours, x {PEER}": theirs / ours}).items()}


def _batch(rows: Transitions) -> TransitionBatch:
    obs, action, reward, next_obs, terminated, truncated = (column.flatten(0, 1).numpy() for column in rows)
    return TransitionBatch(obs, action, next_obs, reward, terminated, truncated)
