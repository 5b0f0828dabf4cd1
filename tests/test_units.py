"""Scaling or shifting an observation, an action or the reward changes no decision, in training or in `learn`."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from pytest import approx

import metamodel

pytestmark = pytest.mark.filterwarnings("ignore::metamodel.OutOfDepthWarning")

STEPS = 20
SMALL = {
    "tasks": {"validation_count": 2},
    "model": {"probe_updates": 20, "updates": 200, "width": 16, "depth": 2, "z_size": 2, "history": 0},
    "policy": {"updates": 8, "learner": {"width": 16}},
    "imagination": {"updates": 60, "rollouts": 48, "horizon": 3, "length": 10, "discount": 0.7, "learning_rate": 0.02},
    "adapt": {"dyna_updates": 10},
}
scales, shifts = st.floats(-3, 3).map(lambda power: 10**power), st.floats(-20, 20)  # a shift is in scales
some_units = st.fixed_dictionaries(dict.fromkeys(("obs", "action", "reward"), st.tuples(scales, shifts)))


def moved(x, action, gain, wind):
    return x + 0.2 * (gain * action + wind)


def path_to_the_origin(units, folder):
    """Of the second episode of an agent whose motor has reversed, in plain units."""

    def told(name, values):
        return units[name][0] * (values + units[name][1])

    def row(x, action, reached):
        reward = told("reward", -(reached**2).sum(-1))
        return {
            "obs": told("obs", x),
            "action": told("action", action),
            "reward": reward,
            "next_obs": told("obs", reached),
        }

    rng, logs = np.random.default_rng(0), []
    for wind in (-0.3, 0.0, 0.3):
        x, action = rng.uniform(-1, 1, (2, 600, 1))
        reached = moved(x, action, 1, wind) + 0.005 * rng.normal(size=x.shape)
        logs.append(row(x, action, reached) | {"truncated": np.arange(600) % STEPS == STEPS - 1})
    agent = metamodel.train(folder, data=logs, quiet=True, **SMALL).agent()
    for _ in range(2):
        agent.reset()
        path = [np.array([0.8])]
        for _ in range(STEPS):
            action = agent.act(told("obs", path[-1])) / units["action"][0] - units["action"][1]
            path.append(moved(path[-1], action, -1, 0.1))
            agent.observe(**row(path[-2], action, path[-1]))
    assert agent.trials.rounds == 1
    return np.concatenate(path)


def test_no_decision_depends_on_units(tmp_path_factory):
    plain = path_to_the_origin(dict.fromkeys(("obs", "action", "reward"), (1, 0)), tmp_path_factory.mktemp("plain"))
    assert abs(plain[-5:]).max() < 0.15

    # Powers of two round alike. Any other change of units rounds differently, which learning amplifies a little.
    doubled = {"obs": (2**-9, 0), "action": (2**4, 0), "reward": (2**11, 0)}
    assert path_to_the_origin(doubled, tmp_path_factory.mktemp("doubled")) == approx(plain, abs=1e-4)

    @settings(max_examples=3, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
    @given(some_units.filter(lambda units: all(scale != 1 and abs(shift) > 1 for scale, shift in units.values())))
    def same(units):
        assert path_to_the_origin(units, tmp_path_factory.mktemp("other")) == approx(plain, abs=0.12)

    same()
