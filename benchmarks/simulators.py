"""Our simulators beside Gymnasium's, on one core."""

import gymnasium as gym
import numpy as np
import torch

from metamodel.collect.benchmark import Benchmark
from metamodel.collect.simulators import Simulators
from metamodel.config_files import build_config
from metamodel.envs.robots import RobotFamily

from .timing import Figure, Figures, in_turn

NUM_ENVS, STEPS = 20, 200
NEVER_ENDS = {"terminate_when_unhealthy": False}
PEERS = {
    "hopper_param": ("Hopper-v5", NEVER_ENDS),
    "walker_param": ("Walker2d-v5", NEVER_ENDS),
    "cheetah_vel": ("HalfCheetah-v5", {}),
    "ant_dir": ("Ant-v5", NEVER_ENDS | {"include_cfrc_ext_in_observation": False}),
}


def simulating() -> Figures:
    """Simulator steps, 20 side by side, same physics and random actions"""
    return {name: figure for env in PEERS for name, figure in _compare(env).items()}


def _compare(env: str) -> Figures:
    benchmark = Benchmark.of(build_config({"env": env}))
    family, (peer_id, options) = benchmark.family, PEERS[env]
    assert isinstance(family, RobotFamily)
    ours = Simulators(
        family, np.ones_like(benchmark.tasks["train"][:NUM_ENVS])
    )  # factors of 1: the asset's own physics
    peer = gym.vector.SyncVectorEnv([lambda: gym.make(peer_id, disable_env_checker=True, **options)] * NUM_ENVS)
    for each in peer.envs:
        each.unwrapped.model.opt.timestep = family.robot.timestep
    actions = torch.rand(STEPS, NUM_ENVS, family.spaces[1].shape[0], generator=torch.Generator().manual_seed(0)) * 2 - 1

    def play_ours() -> None:
        for index in range(NUM_ENVS):
            ours.reset(index, index)
        for action in actions:
            ours.step(action)

    def play_peer() -> None:
        peer.reset(seed=0)
        for action in actions.numpy():
            peer.step(action)

    seconds = in_turn({"ours": play_ours, "SyncVectorEnv": play_peer}, rounds=5)
    figures = {
        f"{env}: {name}, steps/s": Figure.of([NUM_ENVS * STEPS / s for s in some]) for name, some in seconds.items()
    }
    speeds = [theirs / own for own, theirs in zip(*seconds.values(), strict=True)]
    return figures | {f"{env}: x SyncVectorEnv": Figure.of(speeds)}
