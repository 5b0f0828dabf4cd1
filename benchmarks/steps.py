"""One step of a conditioned model, alone and through each adapter, beside mbrl-lib's."""

from collections.abc import Callable
from functools import partial

import torch
from tensordict import TensorDict

from metamodel.adapters import gymnasium, mbrl, pytorch_mppi, stable_baselines3, torchrl
from metamodel.data.logs import Transitions
from metamodel.meta_model import MetaModel
from metamodel.model.dynamics import TaskDynamics
from metamodel.planners.networks import fast_dtype

from .ensemble import PEER, computing_in, peer_env
from .searching import conditioned
from .timing import Figure, Figures, in_turn

ROWS = (1, 100, 10_000)


@torch.no_grad()
def steps(model: MetaModel) -> Figures:
    """The speed of a step after `condition`, over that of the mean of an ensemble of the same size in mbrl-lib"""
    with computing_in(torch.float32):
        plain = conditioned(model, 0)[1]
    reduced, figures = conditioned(model, 0)[1], {}
    for count in ROWS:
        rows, column = model.memory.data.rows(slice(count)), f"{count:,} row{'s' * (count > 1)}"
        rivals = {PEER: _peer(model, count), "dynamics.step": partial(plain.step, rows.obs, rows.action)}
        if fast_dtype("cpu") == torch.bfloat16:
            rivals["the same in bfloat16"] = partial(reduced.step, rows.obs, rows.action)
        seconds = in_turn(rivals | _adapters(plain, rows), calls=max(1, min(50, 3000 // count)))
        peer = seconds.pop(PEER)
        figures[f"{PEER}'s own, ms: {column}"] = Figure.of([1e3 * each for each in peer])
        for name, own in seconds.items():
            figures[f"{name}: {column}"] = Figure.of([a / b for a, b in zip(peer, own, strict=True)])
    return figures


def _peer(model: MetaModel, count: int) -> Callable[[], object]:
    """It takes only a multiple of its members, so it is given up to two rows more."""
    rows = model.memory.data.rows(slice(count + -count % model.world.members))
    env = peer_env("expectation", torch.device("cpu"), model.config.model)
    return partial(env.step, rows.action, env.reset(rows.obs.numpy(), return_as_np=False))


def _adapters(dynamics: TaskDynamics, rows: Transitions) -> dict[str, Callable[[], object]]:
    obs, action, count = rows.obs, rows.action, rows.size
    for_mbrl, widened = mbrl.ModelEnv(dynamics), torch.nn.functional.pad(obs, (0, 2))
    state = for_mbrl.reset(obs.numpy(), return_as_np=False)
    vector = gymnasium.ModelVectorEnv(dynamics, obs, 25, count)
    vec = stable_baselines3.ModelVecEnv(dynamics, obs, 25, count)
    vector.reset(seed=0)
    vec.reset()
    return {
        "for mbrl-lib": partial(for_mbrl.step, action, state),
        "for mbrl-lib, sampled": partial(for_mbrl.step, action, state, sample=True),
        "for pytorch-mppi": partial(pytorch_mppi.MPPI(dynamics).F, widened, action),
        "for TorchRL": partial(_stepped, torchrl.ModelEnv(dynamics, obs), obs, action),
        "for Gymnasium": partial(vector.step, action.numpy()),
        "for Stable-Baselines3": partial(vec.step, action.numpy()),
    }


def _stepped(env: torchrl.ModelEnv, obs: torch.Tensor, action: torch.Tensor) -> TensorDict:
    return env.step(TensorDict(observation=obs, action=action, batch_size=[len(obs)]))
