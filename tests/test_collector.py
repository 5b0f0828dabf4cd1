"""What the collector's SAC learns from, and what it logs."""

import torch
from pytest import approx

from metamodel.collect.replay import Replay
from metamodel.data.logs import Transitions
from metamodel.envs.robots import CheetahVel


def step(time, pitch=0.0):
    obs, flag = torch.zeros(2, 1, 1, 17), torch.tensor([[False]])
    obs[..., 0], obs[1, ..., 1] = time, pitch
    return Transitions(obs[0], torch.zeros(1, 1, 6), torch.ones(1, 1), obs[1], flag, flag)


def test_multi_step_returns_pay_for_posture_and_the_logs_do_not():
    replay = Replay(CheetahVel(), 1, 3)
    replay.set_tasks(torch.zeros(1, 1))
    for time, pitch in enumerate([-1.6, 0.5, 1.1]):
        replay.add(step(time, pitch))
    batch = replay.sample(30, 2, 0.5, torch.Generator().manual_seed(0))
    by_time = dict(zip(batch.obs[:, 0].tolist(), batch.reward.tolist(), strict=True))
    assert by_time == approx({0: -1 + 0.5 * 1, 1: 1 + 0.5 * 0, 2: 0}, abs=1e-6)
    assert replay.data.reward.tolist() == [[1, 1, 1]]


def test_a_full_replay_forgets_its_oldest_rows_and_keeps_each_with_its_task():
    replay = Replay(CheetahVel(), 1, 3)
    for time in range(5):
        replay.set_tasks(torch.tensor([[10.0 * time]]))
        replay.add(step(time))
    batch = replay.sample(30, 2, 0.5, torch.Generator().manual_seed(0))
    found = {*zip(*(x.tolist() for x in (batch.obs[:, 0], batch.task[:, 0], batch.reward)), strict=True)}
    assert found == {(2, 20, 1.5), (3, 30, 1.5), (4, 40, 1)}
