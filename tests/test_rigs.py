"""Free runs on plants like real rigs: slow and noisy, integrating, late, or logged under feedback."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from pytest import approx
from scipy.signal import lfilter

import metamodel
from metamodel import MetamodelError
from metamodel.adapt.held_out import errors_of_no_change, free_run_errors, runs_better
from metamodel.config import Config
from metamodel.config_files import overlay
from metamodel.data.arrays import logs_from_arrays
from metamodel.data.sampler import Sampler
from metamodel.model.residual import Residual
from metamodel.run.folder import Run
from metamodel.run.sizing import sized_for
from metamodel.train.history import GENEROSITY, choose_history, dead_time

pytestmark = pytest.mark.filterwarnings("ignore::metamodel.OutOfDepthWarning")


def steps(y, u):
    return {"obs": y[:-1], "action": u[:-1], "next_obs": y[1:]}


def trained(folder, logs, **sizes):
    brief = {"policy": {"updates": 8}, "tasks": {"validation_count": 2}, "quiet": True}
    return metamodel.train(folder, data=logs, model={"width": 16, "depth": 1} | sizes, **brief)


def random_steps(rng, count, hold):
    return np.repeat(rng.uniform(0, 1, (count // hold, 1)), hold, axis=0)


def free_run_error(dynamics, y, u, start=20):
    path = dynamics.rollout(y[start], u[start:-1], past={"obs": y[:start], "action": u[:start]})
    return np.sqrt(np.mean((path.mean.numpy() - y[start + 1 :]) ** 2))


def heater(seed, count=600):
    """Its sensor's noise is larger than a step's change."""
    rng = np.random.default_rng(seed)
    u = random_steps(rng, count, 60)
    y = lfilter([0, 0.1], np.poly([0.99, 0.8]), u - 0.5, axis=0) + 40
    return y + 0.15 * rng.normal(size=y.shape), u


@pytest.fixture(scope="module")
def heater_model(tmp_path_factory):
    logs = [{name: np.concatenate([steps(*heater(seed))[name] for seed in range(4)]) for name in steps(*heater(0))}]
    return trained(tmp_path_factory.mktemp("heater"), logs, history=2, updates=240)


def test_a_slow_noisy_plant_runs_freely_far_better_than_arx_of_the_same_history(heater_model):
    def regressors(y, u, t):
        return np.array([*y[t - 2 : t + 1, 0], *u[t - 2 : t + 1, 0], 1])

    pairs = [(regressors(y, u, t), y[t + 1, 0]) for y, u in map(heater, range(4)) for t in range(2, 599)]
    weights, (y, u) = np.linalg.lstsq(*map(np.array, zip(*pairs, strict=True)))[0], heater(9)
    arx = y.copy()
    for t in range(20, 599):
        arx[t + 1] = regressors(arx, u, t) @ weights
    assert free_run_error(heater_model.condition(), y, u) < 0.7 * np.sqrt(np.mean((arx - y)[21:] ** 2))


@pytest.mark.parametrize("rows", [30, 150, 600])
def test_no_context_makes_a_free_run_much_worse_than_none(heater_model, rows):
    dynamics, test = heater_model.condition(**steps(*(x[:rows] for x in heater(5)))), heater(9)
    assert free_run_error(dynamics, *test) < 1.5 * free_run_error(heater_model.condition(), *test)


def test_a_model_that_drifts_loses_the_test_however_well_it_predicts_one_step(heater_model):
    dynamics = heater_model.condition(**steps(*heater(5)))
    rows, ensemble = dynamics.context.rows(torch.arange(590)[None, None]), heater_model.condition().ensemble
    domain, residual = ensemble.domain, Residual(*map(torch.zeros_like, dynamics.ensemble.residual))
    still = residual._replace(share=residual.share + 1, weights=residual.weights.clone())
    still.weights[:, :, domain.obs_size + 1] = -domain.change.mean / domain.change.std
    expected = errors_of_no_change(domain, rows)
    assert free_run_errors(ensemble._replace(residual=still), rows) == approx(expected, rel=1e-3)
    assert expected[0, -1] == approx((rows.next_obs - rows.obs[0, 0, 0])[..., 0].abs().mean() / domain.change.std[0])
    assert dynamics.explains_context and runs_better(free_run_errors(ensemble, rows), expected)
    assert not runs_better(torch.tensor([0.1, 0.1, 3.0]), torch.tensor([1.0, 1.0, 2.0]))


def test_an_integrator_keeps_the_linear_model(tmp_path):
    def cart(seed):
        rng = np.random.default_rng(seed)
        u = random_steps(rng, 1500, 10) - 0.5
        return lfilter([0, 0.01], np.poly([1, 0.9]), u, axis=0) + 1e-5 * rng.normal(size=u.shape), u

    model, (y, u) = trained(tmp_path, [steps(*cart(0))], history=3, updates=40), cart(1)
    assert "a linear one predicts" in (tmp_path / "log.txt").read_text()
    assert free_run_error(model.condition(), y, u) < 0.05 * y.std()


def late(delay, columns=1, count=2000):
    """Of its columns, the first alone answers to the command."""
    rng = np.random.default_rng(0)
    u, y = random_steps(rng, count, 10), lfilter([0.02], [1, -0.9], rng.normal(size=(count, columns)), axis=0)
    y[:, :1] += lfilter([0] * (delay + 1) + [1], [1, -0.9], u, axis=0)
    return logs_from_arrays([steps(y, u)])


@pytest.mark.parametrize(("delay", "columns"), [(0, 1), (15, 1), (60, 1), (200, 1), (20, 40)])
def test_the_dead_time_is_found(delay, columns):
    assert delay / GENEROSITY <= dead_time(late(delay, columns), 256) <= delay + 3


def test_a_long_dead_time_gets_a_longer_history(tmp_path):
    run = Run(tmp_path, overlay(Config(), {"model": {"probe_updates": 300}}), quiet=True)
    assert 66 < choose_history(run, late(60)) < 100


def test_one_late_column_among_many_gets_its_history(tmp_path):
    run = Run(tmp_path, Config(), quiet=True)
    assert choose_history(run, late(8, columns=30, count=6000)) == 12


def test_a_state_past_the_limit_is_refused_at_once(tmp_path):
    x = np.random.default_rng(0).normal(size=(300, 201))
    with pytest.raises(MetamodelError, match=r"model\.history can be at most 9 "):
        trained(tmp_path, [steps(x[:, 1:], x[:, :1])], history=32)


def under_feedback(seed, count, excitation=0.0):
    rng, state, load, rows = np.random.default_rng(seed), 0.0, 0.0, []
    for nudge in random_steps(rng, count, 5)[:, 0]:
        load = 0.95 * load + 0.3 * rng.normal()
        rows.append((reading := 50 + state + load, command := 40 + 2 * (50 - reading) + excitation * (nudge - 0.5)))
        state += (2 * (command - 40) - state) / 10
    return steps(*np.round(rows, 2).T[..., None])


def test_logs_under_feedback_give_wide_bands_low_trust_and_no_agent_until_a_step_test(tmp_path):
    with pytest.warns(UserWarning, match=r"cannot show what action\[0\] does"):
        model = trained(tmp_path, [under_feedback(0, 2000)], history=0, updates=200)
    held, tested = (model.condition(**under_feedback(1, 400, excitation)) for excitation in (0, 8))
    usual, raised = (held.step([50.0], [command]).trust for command in (40.0, 43.0))
    assert usual > 0.9 and raised < 0.5
    path = held.rollout([50.0], np.full((5, 1), 43.0))
    assert path.low[-1] < 50 + 6 * (1 - 0.9**5) < path.high[-1]

    def reward(obs, action, next_obs):
        return -(next_obs - 52).square().sum(-1)

    with pytest.raises(MetamodelError, match="Run a step test"):
        model.agent(held, reward=reward)
    assert model.agent(tested, reward=reward).act([50.0]) > 41


def test_free_runs_in_training_stay_in_their_episode_and_out_of_held_out_rows():
    numbers = np.arange(400.0)[:, None]
    rows = {"obs": numbers, "action": numbers, "next_obs": numbers + 1, "truncated": numbers[:, 0] == 129}
    sampler = Sampler(logs_from_arrays([rows]), 0.2)
    runs, is_real = sampler.stretches(torch.tensor([0]), 5000, 30, torch.Generator().manual_seed(0))
    spans = zip(sampler.held_out.starts.tolist(), sampler.held_out.lengths.tolist(), strict=True)
    held_out = {start + step for start, length in spans for step in range(length)}
    assert {*runs.obs.flatten().tolist()} == {*range(400)} - held_out
    assert (runs.obs[1:, ..., 0] - runs.obs[:-1, ..., 0] == is_real[1:]).all()
    assert ((runs.obs < 130) == (runs.obs[0] < 130)).all()


def test_small_logs_get_a_small_model_unless_another_is_asked_for():
    small, asked = late(0), replace(Config(), asked=("model.width",))
    assert sized_for(small, asked).model.depth < Config().model.depth
    assert sized_for(small, asked).model.width == Config().model.width
    assert sized_for(late(0, columns=40), Config()) == Config()
