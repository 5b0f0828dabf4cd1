"""No one number decides anything, nothing true is clamped or sampled away, and nothing is stale."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from pytest import approx
from small_runs import refusal
from tiny import play

import metamodel
import metamodel.envs
from metamodel.data.arrays import logs_from_arrays
from metamodel.model.domain import Domain
from metamodel.run import training

pytestmark = pytest.mark.filterwarnings("ignore::metamodel.OutOfDepthWarning")
BRIEF = {"preset": "smoke", "policy": {"updates": 8}, "imagination": {"updates": 0}, "quiet": True}


@pytest.fixture(scope="module")
def pendulum():
    return metamodel.load("pendulum")


def swinging(task, steps=200):
    rng, env = np.random.default_rng(0), gym.make("metamodel/pendulum-v0", task=task)
    return {name: column[:steps] for name, column in play(env, lambda _: rng.uniform(-2, 2, 1)).items()}


def cart(gain, rows=600, seed=0):
    action = np.random.default_rng(seed).uniform(-1, 1, (rows, 1))
    path = np.cumsum(np.vstack([[0], 0.05 * gain * action]), axis=0)
    return {"obs": path[:-1], "action": action, "next_obs": path[1:]}


def test_a_prediction_is_not_drawn_back_into_the_logs_range(pendulum):
    assert pendulum.condition().step([1.0, 0.0, 100.0], [0.0]).next_obs[2] == approx(100, abs=10)


def test_scales_see_one_row_in_very_many_and_an_impact_keeps_its_size():
    obs, reward = np.zeros((400_000, 2)), np.zeros(400_000)
    next_obs = obs + np.random.default_rng(0).normal(size=obs.shape) * [1, 0]
    next_obs[123, 1], reward[456], next_obs[789, 0] = 1, 1, 30
    data = logs_from_arrays([cart(1)]).data.rows(torch.zeros(len(obs), dtype=torch.long))
    data = data._replace(obs=torch.tensor(obs).float(), next_obs=torch.tensor(next_obs).float())
    domain = Domain.of(data._replace(reward=torch.tensor(reward).float()), torch.Generator().manual_seed(0))
    assert domain.has_rewards and domain.moving.tolist() == [1, 1]
    assert domain.target(data.next_obs[789])[0] == approx(30, rel=0.05)


@pytest.mark.parametrize("reading", [0.0, 0.3, 65535.0])
def test_one_bad_reading_leaves_a_familiar_task_familiar(pendulum, reading):
    rows = swinging((1.0, 1.0))
    clean = pendulum.condition(**rows)
    rows["obs"][11, 0] = rows["next_obs"][10, 0] = reading
    with warnings.catch_warnings(action="ignore"):
        spoilt = pendulum.condition(**rows)
    assert spoilt.novelty.score < 1 and spoilt.explains_context
    given = [0.0, 1.0, 0.0], [2.0]
    assert spoilt.step(*given).next_obs.numpy() == approx(clean.step(*given).next_obs.numpy(), abs=0.01)


def test_loaded_weights_take_effect_and_the_old_context_is_forgotten(pendulum):
    light, heavy = (pendulum.condition(**swinging(task, 60)) for task in ((0.75, 0.75), (1.25, 1.25)))
    light.load_state_dict(light.state_dict())
    assert light.explains_context
    light.load_state_dict(heavy.state_dict())
    given = [0.0, 1.0, 0.0], [2.0]
    assert torch.equal(light.step(*given).next_obs, heavy.step(*given).next_obs)
    with pytest.raises(metamodel.MetamodelError, match="that this model's `condition` returned"):
        pendulum.agent(light)


def test_a_loaded_model_outlives_its_file(pendulum, tmp_path):
    pendulum.save(path := tmp_path / "model.safetensors")
    loaded = metamodel.load(path)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert torch.equal(loaded.memory.data.obs, pendulum.memory.data.obs)


def test_going_on_calibrates_on_no_row_that_the_old_model_trained_on(tmp_path, monkeypatch):
    metamodel.train(tmp_path / "old", data=[cart(0.5), cart(1)], model={"history": 0}, **BRIEF)
    gains = []

    def note(model, pairs):
        gains.extend(((rows.next_obs - rows.obs) / rows.action / 0.05).median().item() for _, rows in pairs)

    monkeypatch.setattr(training, "calibrate", note)
    metamodel.train(tmp_path / "new", data=[cart(2, seed=1)], start=tmp_path / "old", **BRIEF)
    assert gains and gains == approx([2] * len(gains), abs=0.01)


def test_logs_at_another_rate_than_the_models_are_refused(tmp_path):
    for name, step in (("slow", 1.0), ("quick", 0.1)):
        rows = np.hstack([step * np.arange(600)[:, None], cart(1)["obs"], cart(1)["action"]])
        np.savetxt(tmp_path / f"{name}.csv", rows, delimiter=",", header="t,x,u", comments="")
    columns = {"obs": ["x"], "action": ["u"], "time": "t"}
    metamodel.train(tmp_path / "run", data=tmp_path / "slow.csv", columns=columns, **BRIEF)
    quick = "--data", tmp_path / "quick.csv"
    assert "time step of 0.1" in refusal("evaluate", tmp_path / "run", *quick)
    assert "time step of 0.1" in refusal("train", *quick, "--from", tmp_path / "run", "--out", tmp_path / "more")


@pytest.mark.parametrize("text", ["seed = " + "[" * 5000 + "]" * 5000, "seed = " + "9" * 5000], ids=["deep", "long"])
def test_a_config_past_all_reason_gets_a_message(tmp_path, text):
    (tmp_path / "odd.toml").write_text(text)
    assert "cannot read" in refusal("train", "--env", "pendulum", "--config", tmp_path / "odd.toml")
