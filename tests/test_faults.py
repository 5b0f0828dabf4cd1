"""Delay, hidden columns and sensor noise, on one environment and on a family."""

import pickle
import sys
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from pytest import approx

from metamodel import envs
from metamodel.envs.family import FamilyError
from metamodel.envs.registry import find_family, make_env


def observations(env, actions, seed=0):
    return np.array([env.reset(seed=seed)[0], *(env.step(np.float32([action]))[0] for action in actions)])


@pytest.mark.parametrize(("low", "rest"), [(-2.0, 0.0), (0.5, 0.5)])
def test_commands_arrive_late_and_none_crosses_a_reset(low, rest):
    inner = make_env("pendulum")
    inner.action_space = gym.spaces.Box(low, 2.0, (1,))
    delayed, expected = envs.Delay(inner, 2), observations(make_env("pendulum"), [rest, rest, 1, 2])
    for _ in range(2):
        assert observations(delayed, [1, 2, 1.5, 1.5]) == approx(expected)


def test_noise_has_its_size_and_its_seed_and_leaves_the_system_alone():
    noisy = envs.SensorNoise(make_env("pendulum"), [0, 0.1, 2])
    seen, true = observations(noisy, [1] * 400), observations(make_env("pendulum"), [1] * 400)
    assert (seen - true).std(0) == approx([0, 0.1, 2], rel=0.15)
    assert (observations(noisy, [1] * 400) == seen).all()
    other = observations(noisy, [], seed=1) - observations(make_env("pendulum"), [], seed=1)
    assert other[0, 2] != approx(seen[0, 2] - true[0, 2], abs=1e-3)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_nested_faults_are_a_family_that_a_module_can_name(monkeypatch):
    family = envs.with_sensor_noise(envs.with_delay(envs.with_hidden_columns("pendulum", ["spin"]), 1), 0)
    monkeypatch.setitem(sys.modules, "plants", SimpleNamespace(Blind=pickle.loads(pickle.dumps(family))))
    found, env = find_family("plants:Blind"), make_env("plants:Blind")
    assert (found.obs_names, found.spaces[0].shape, found.alive_between) == (("cos_angle", "sin_angle"), (2,), {})
    assert observations(env, [2, 1, 1]) == approx(observations(make_env("pendulum"), [0, 2, 1])[:, :2])
    check_env(env, skip_render_check=True)


def test_a_termination_rule_follows_its_column_or_is_dropped():
    family = find_family("pendulum")
    family.alive_between = {1: (-0.5, 0.5)}
    assert envs.with_hidden_columns(family, [0]).alive_between == {0: (-0.5, 0.5)}
    assert envs.with_hidden_columns(family, [1]).alive_between is None
    assert envs.with_sensor_noise(family, [1, 0, 1]).alive_between == {1: (-0.5, 0.5)}
    assert envs.with_sensor_noise(family, 0.1).alive_between is None


def test_the_posture_cost_reads_its_own_column_or_is_dropped():
    obs = np.float32([[1.6] + [3] * 15])
    assert envs.with_hidden_columns("cheetah_vel", ["height"]).posture_cost(obs) == approx([2])
    blind = envs.with_hidden_columns("cheetah_vel", ["pitch"])
    assert blind.posture_cost(obs) == approx([0])
    assert not blind.has_fallen(obs).any()


def test_a_fault_keeps_only_the_symmetries_that_it_shares():
    ant = find_family("ant_dir")
    faulty = {
        7: [envs.with_delay(ant, 1), envs.with_sensor_noise(ant, 0.1), envs.with_hidden_columns(ant, range(13, 27))],
        1: [envs.with_motor_fault(ant, {0: 0}), envs.with_hidden_columns(ant, ["leg1_hip"])],
        3: [envs.with_sensor_noise(ant, np.eye(27)[13])],
    }
    for count, families in faulty.items():
        for family in families:
            assert [each.obs.shape for each in family.symmetries()] == [family.spaces[0].shape * 2] * count


@pytest.mark.parametrize(
    ("fault", "argument", "cause"),
    [
        (envs.with_delay, -1, "whole number"),
        (envs.with_delay, 1.5, "whole number"),
        (envs.with_hidden_columns, [3], "no column 3"),
        (envs.with_hidden_columns, "speed", "no column 'speed'"),
        (envs.with_hidden_columns, [0, 1, 2], "must stay"),
        (envs.with_sensor_noise, [1, 1], "std must be"),
        (envs.with_sensor_noise, -1, "std must be"),
    ],
)
def test_a_fault_that_does_not_fit_is_refused(fault, argument, cause):
    with pytest.raises(FamilyError, match=cause):
        fault("pendulum", argument)
