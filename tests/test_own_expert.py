"""A family with its own expert and with `Dict` observations, trained with a callback."""

import gymnasium as gym
import numpy as np
import pytest
from small_runs import SIZE, SMALL, refusal, results

import metamodel
from metamodel.collect.dataset import Dataset
from metamodel.config_files import read_table
from metamodel.envs import with_delay
from metamodel.envs.point import PointGoal
from metamodel.storage import read_metrics


class Guided(PointGoal):
    def make(self, task):
        space = gym.spaces.Dict(x=gym.spaces.Box(-9, 9, (1,)), y=gym.spaces.Box(-9, 9, ()))
        return gym.wrappers.TransformObservation(super().make(task), lambda obs: {"y": obs[1], "x": obs[:1]}, space)

    def expert(self, task):
        goal, steps = np.concatenate([task["goal_x"], task["goal_y"]]), iter(range(self.episode_steps))
        return lambda obs: (goal - obs) / 0.2 + 0 * next(steps)  # it would raise in a second episode


def test_an_expert_makes_the_logs_and_is_the_oracle_and_a_callback_sees_each_metric(tmp_path, monkeypatch):
    monkeypatch.setattr("metamodel.collect.collector.train_stage", None)
    seen, settings = [], read_table(SMALL) | {"env": f"{__name__}:Guided", "quiet": True}

    def callback(stage, metrics):
        seen.append({"stage": stage, **metrics})
        assert seen[-1] in read_metrics(tmp_path / "metrics.jsonl")

    model = metamodel.train(tmp_path, callback=callback, **settings)
    assert seen == read_metrics(tmp_path / "metrics.jsonl") and len(seen) > 10
    assert all(row["oracle_return"] > 20 for row in results(tmp_path)["rows"])

    dataset = Dataset(model.config)
    rows, goal = dataset.logs.task(0), dataset.benchmark.tasks["train"][0]
    noise = (rows.action.numpy() - np.clip((goal - rows.obs.numpy()) / 0.2, -1, 1)).reshape(-1, 3, 25, 2)
    first, middle, last = noise.std((0, 2, 3))
    assert first > 0.5 > middle > 0.2 and last == pytest.approx(0.1, abs=0.02)
    with pytest.raises(metamodel.MetamodelError, match="callback must be a function"):
        metamodel.train(tmp_path, callback="wandb", **settings)


def test_a_fault_flattens_observations_and_drops_the_expert():
    delayed = with_delay(Guided(), 1)
    assert delayed.spaces[0].shape == (2,) and not delayed.defines("expert")


@pytest.mark.parametrize(
    ("act", "cause"),
    [(lambda obs: 1 / 0, "raised ZeroDivisionError"), (lambda obs: 0.5, "returned an action of shape (1,)")],
)
def test_a_faulty_expert_is_named(tmp_path, monkeypatch, act, cause):
    monkeypatch.setenv("METAMODEL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Guided, "expert", lambda self, task: act)
    assert f"Guided.expert {cause}" in refusal("train", "--env", f"{__name__}:Guided", *SIZE, "--out", tmp_path / "run")
