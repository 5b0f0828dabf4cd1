"""Our ensemble beside mbrl-lib's, both of one size with SiLU, at the hopper's widths and with untrained weights."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count, pairwise
from types import SimpleNamespace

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

from .timing import Figure, Figures, beside, in_turn

OBS, ACTION, MEMBERS, WIDTH, DEPTH = 11, 3, 5, 200, 4
LARGE = ModelSettings(members=MEMBERS, width=WIDTH, depth=DEPTH)
PLANS, PARTICLES, HORIZON = 500, 20, 15
STEP_ROWS, TRAINING_TASKS, TRAINING_ROWS = 2010, 16, 16
PEER = "mbrl-lib"


def scoring(device: torch.device) -> Figures:
    """Scoring 500 plans x 20 particles x 15 steps, at 5 x (4 x 200)"""
    plans, start = torch.rand(PLANS, HORIZON, ACTION, device=device) * 2 - 1, torch.zeros(1, OBS, device=device)
    peer, bound = _peer_env("random_model", device), torch.ones(ACTION, device=device)
    rivals: dict[str, Callable] = {
        PEER: partial(peer.evaluate_action_sequences, plans, np.zeros(OBS, np.float32), PARTICLES)
    }
    products = {}
    for name, world in _worlds(device).items():
        planner = MPC(_dynamics(world), -bound, bound, SearchSettings(particles=PARTICLES))
        rivals[name] = partial(torch.inference_mode(planner.score), start, plans[None])
        products |= {(name, kernel): work for kernel, work in _products(getattr(torch, name), device).items()}
    seconds = in_turn(rivals | {" by ".join(key): work for key, work in products.items()})

    figures = beside(PEER, {name: seconds[name] for name in rivals})
    sizes = [OBS + ACTION, *[WIDTH] * DEPTH, 2 * OBS + 1]
    rows = PLANS * PARTICLES * HORIZON
    scoring_work, product_work = (2e-9 * rows * size for size in (sum(a * b for a, b in pairwise(sizes)), WIDTH**2))
    for name, kernel in products:
        rates = [product_work / value for value in seconds[f"{name} by {kernel}"]]
        shares = [100 * scoring_work / value / rate for value, rate in zip(seconds[name], rates, strict=True)]
        figures[f"{name} products alone by {kernel}, GFLOP/s"] = Figure.of(rates)
        figures[f"{name}, % of that {kernel} rate"] = Figure.of(shares)
    return figures


def stepping(device: torch.device) -> Figures:
    """`dynamics.step` on 2,010 rows, ensemble mean"""
    obs, action = torch.randn(STEP_ROWS, OBS, device=device), torch.rand(STEP_ROWS, ACTION, device=device)
    figures = {}
    for size in (LARGE, ModelSettings()):
        peer = _peer_env("expectation", device, size)
        rivals = {PEER: partial(peer.step, action, peer.reset(obs.cpu().numpy(), return_as_np=False))}
        rivals |= {name: partial(_dynamics(world).step, obs, action) for name, world in _worlds(device, size).items()}
        timed = beside(PEER, in_turn(rivals, calls=10))
        figures |= {f"{size.members} x ({size.depth} x {size.width}): {name}": each for name, each in timed.items()}
    return figures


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


def _worlds(device: torch.device, size: ModelSettings = LARGE) -> dict[str, WorldModel]:
    """By precision. Ours does more than the peer: it is conditioned on z, and its reward has a network of its own."""
    generator, worlds = torch.Generator().manual_seed(0), {}
    domain = Domain.of(_rows(1000), generator, alive_between={})
    for name in ["bfloat16"] * (fast_dtype(device.type) == torch.bfloat16) + ["float32"]:
        precision = "float32" if name == "float32" else "auto"
        settings = replace(size, precision=precision)
        worlds[name] = WorldModel(domain, Structure("gain", "shared"), settings, generator).to(device)
    return worlds


def _dynamics(world: WorldModel) -> TaskDynamics:
    z = torch.rand(1, ModelSettings.z_size, device=world.interval_scale.device)
    return TaskDynamics(world.requires_grad_(False), z)


def peer_model(
    propagation: str, device: torch.device, size: ModelSettings = LARGE
) -> mbrl.models.OneDTransitionRewardModel:
    activation = {"_target_": "torch.nn.SiLU"}
    net = mbrl.models.GaussianMLP(
        OBS + ACTION, OBS + 1, device, size.depth, size.members, size.width, False, propagation, False, activation
    )
    return mbrl.models.OneDTransitionRewardModel(net, normalize=True)


def _peer_env(propagation: str, device: torch.device, size: ModelSettings = LARGE) -> mbrl.models.ModelEnv:
    spaces = SimpleNamespace(observation_space=Box(-np.inf, np.inf, (OBS,)), action_space=Box(-1, 1, (ACTION,)))
    return mbrl.models.ModelEnv(
        spaces, peer_model(propagation, device, size), no_termination, None, torch.Generator(device)
    )


def _products(dtype: torch.dtype, device: torch.device) -> dict[str, Callable[[], None]]:
    """One hidden layer's products for all the scoring's rows, and nothing else, by each kernel that torch has."""
    rows = PLANS * PARTICLES // MEMBERS
    x, weight = (torch.randn(size, WIDTH, dtype=dtype, device=device) for size in (rows, WIDTH))
    kernels = {"torch.mm": lambda: torch.mm(x, weight)}
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        kernels["oneDNN"] = lambda: torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")

    def repeat(kernel: Callable[[], object]) -> None:
        for _ in range(MEMBERS * HORIZON):
            kernel()

    return {name: partial(repeat, kernel) for name, kernel in kernels.items()}
