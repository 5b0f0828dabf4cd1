"""Our ensemble beside mbrl-lib's, both of one size with SiLU, at the hopper's widths and with untrained weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

import mbrl.models
import numpy as np
import torch
from gymnasium.spaces import Box
from mbrl.env.termination_fns import no_termination
from mbrl.types import TransitionBatch

from metamodel.config import ModelSettings
from metamodel.data.logs import Transitions
from metamodel.model.domain import Domain
from metamodel.model.dynamics import TaskDynamics
from metamodel.model.losses import decoder_loss
from metamodel.model.world import Structure, WorldModel
from metamodel.planners import MPC, SearchSettings
from metamodel.planners.networks import fast_dtype
from metamodel.planners.soap import TURN_EVERY
from metamodel.train.model import Trainer

from .timing import Figures, beside, in_turn

OBS, ACTION, MEMBERS, WIDTH, DEPTH = 11, 3, 5, 200, 4
LARGE = ModelSettings(members=MEMBERS, width=WIDTH, depth=DEPTH)
PLANS, PARTICLES, HORIZON = 500, 20, 15
TRAINING_TASKS, TRAINING_ROWS = 16, 16
PEER = "mbrl-lib"


@contextmanager
def computing_in(dtype: torch.dtype) -> Iterator[None]:
    """Our hidden layers use `dtype` on any CPU. Left to choose, they may take bfloat16, which the peer never does."""
    with patch("metamodel.planners.networks.fast_dtype", return_value=dtype):
        yield


def scoring(device: torch.device) -> Figures:
    """Scoring 500 plans x 20 particles x 15 steps, at 5 x (4 x 200)"""
    plans, start = torch.rand(PLANS, HORIZON, ACTION, device=device) * 2 - 1, torch.zeros(1, OBS, device=device)
    peer, bound = peer_env("random_model", device), torch.ones(ACTION, device=device)
    rivals: dict[str, Callable] = {
        PEER: partial(peer.evaluate_action_sequences, plans, np.zeros(OBS, np.float32), PARTICLES)
    }
    for name, world in _worlds(device).items():
        for label, trust in ((name, True), (f"{name} without trust", False)):
            planner = MPC(_dynamics(world), -bound, bound, SearchSettings(particles=PARTICLES), trust=trust)
            rivals[label] = partial(torch.inference_mode(planner.score), start, plans[None])
    figures = beside(PEER, in_turn(rivals, rounds=3))
    return {name.replace(", ", ": "): figure for name, figure in figures.items()}


def training(device: torch.device) -> Figures:
    """One training step of the ensemble, 256 rows a member, at 5 x (4 x 200)"""
    rows, generator = _rows(MEMBERS, TRAINING_TASKS, TRAINING_ROWS), torch.Generator(device)
    peer = peer_model("random_model", device)
    peer_optimiser = torch.optim.Adam(peer.parameters(), lr=1e-3, weight_decay=1e-5)
    obs, action, reward, next_obs, terminated, truncated = (column.flatten(1, 2).numpy() for column in rows)
    batch = TransitionBatch(obs, action, next_obs, reward, terminated, truncated)
    rivals: dict[str, Callable] = {PEER: partial(peer.update, batch, peer_optimiser)}
    rows, z = rows.to(device), torch.rand(TRAINING_TASKS, ModelSettings.z_size, device=device)

    def update(trainer: Trainer, steps: Iterator[int]) -> None:
        trainer.step(decoder_loss(trainer.world, rows, z, generator), next(steps))

    for optimiser in ("adam", "soap"):
        for name, world in _worlds(device).items():
            rivals[f"{name} with {optimiser}"] = partial(
                update, Trainer(world, ModelSettings(optimiser=optimiser)), count()
            )
    return beside(PEER, in_turn(rivals, calls=TURN_EVERY))


def _rows(*shape: int) -> Transitions:
    obs, flags = torch.randn(*shape, OBS), torch.zeros(shape, dtype=torch.bool)
    action, next_obs = torch.rand(*shape, ACTION) * 2 - 1, obs + 0.1 * torch.randn_like(obs)
    return Transitions(obs, action, torch.randn(shape), next_obs, flags, flags)


def _worlds(device: torch.device) -> dict[str, WorldModel]:
    """By precision. Ours does more than the peer: it is conditioned on z, and its reward has a network of its own."""
    generator, worlds = torch.Generator().manual_seed(0), {}
    domain = Domain.of(_rows(1000), generator, alive_between={})
    for name in ["bfloat16"] * (fast_dtype(device.type) == torch.bfloat16) + ["float32"]:
        precision = "float32" if name == "float32" else "auto"
        settings = replace(LARGE, precision=precision)
        worlds[name] = WorldModel(domain, Structure("gain", "shared"), settings, generator).to(device)
    return worlds


def _dynamics(world: WorldModel) -> TaskDynamics:
    z = torch.rand(1, ModelSettings.z_size, device=world.interval_scale.device)
    return TaskDynamics(world.requires_grad_(False), z, logged=_rows(1000))


def peer_model(
    propagation: str, device: torch.device, size: ModelSettings = LARGE
) -> mbrl.models.OneDTransitionRewardModel:
    activation = {"_target_": "torch.nn.SiLU"}
    net = mbrl.models.GaussianMLP(
        OBS + ACTION, OBS + 1, device, size.depth, size.members, size.width, False, propagation, False, activation
    )
    return mbrl.models.OneDTransitionRewardModel(net, normalize=True)


def peer_env(propagation: str, device: torch.device, size: ModelSettings = LARGE) -> mbrl.models.ModelEnv:
    spaces = SimpleNamespace(observation_space=Box(-np.inf, np.inf, (OBS,)), action_space=Box(-1, 1, (ACTION,)))
    return mbrl.models.ModelEnv(
        spaces, peer_model(propagation, device, size), no_termination, None, torch.Generator(device)
    )
