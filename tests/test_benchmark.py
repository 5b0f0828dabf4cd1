"""Shipped behaviour policies and oracles, and the controls that show whether a context was worth anything."""

import importlib

import numpy as np
import pytest
import torch
from doc_blocks import ROOT
from small_runs import POINT, command, outcome, results
from tiny import point_context

import metamodel
from metamodel.collect import collector
from metamodel.collect.behaviour import checkpoints, reference_returns
from metamodel.collect.dataset import Dataset
from metamodel.collect.shipped import read_checkpoints
from metamodel.config_files import build_config
from metamodel.data.sampler import episode_returns
from metamodel.envs.registry import FAMILIES
from metamodel.eval.protocol import trials
from metamodel.eval.results import controls
from metamodel.progress import Progress
from metamodel.report.tables import controls_sheet
from metamodel.workers import open_workers


@pytest.fixture
def shipping(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "results")
    return importlib.import_module("ship_experts")


def collected(cache, **settings):
    dataset = Dataset(build_config(settings), cache=cache)
    with open_workers(0) as workers:
        collector.complete(dataset, workers, Progress(quiet=True))
    return dataset


@pytest.mark.parametrize("env", FAMILIES)
def test_every_split_and_test_range_has_its_policies_and_their_recipe(env, shipping):
    needed = set()
    for split in ("ood", "paper"):
        dataset = Dataset(build_config({"env": env, "split": split}))
        for name in ("train", *dataset.test_sets):
            needed.add(path := dataset.shipped_path(name))
            assert checkpoints(dataset.job(name), read_checkpoints(path, 1))[0].actor.flat.isfinite().all()
    assert {path.name for path in needed} == {f"{env}-{within}.safetensors" for within in shipping.RECIPES[env]}
    assert sum(path.stat().st_size for path in (ROOT / "configs" / "experts").iterdir()) < 15e6


@pytest.mark.parametrize(("env", "least"), [("hopper_param", 340), ("walker_param", 600), ("cheetah_dir", 1700)])
def test_an_oracle_does_well_in_tasks_of_any_seed(env, least):
    dataset = Dataset(build_config({"env": env, "tasks": {"seed": 5, "test_count": 8}}))
    found = reference_returns(dataset.job("iid"), read_checkpoints(dataset.shipped_path("iid"), 4, consecutive=True))
    assert found["oracle"].mean() > least


def test_logs_run_from_random_to_expert_with_no_training(tmp_path, monkeypatch):
    monkeypatch.setattr(collector, "train_stage", lambda *_: pytest.fail("a policy was trained"))
    dataset = collected(tmp_path, env="pendulum", tasks={"test_count": 2}, collect={"steps": 1, "checkpoints": 3})
    first, _, last = episode_returns(dataset.logs).view(20, 3).mean(0)
    assert first < -1400 and last > -400
    assert dataset.policies("ood_extreme")["oracle"].mean() > -200


def test_a_test_range_of_the_users_gets_an_oracle_trained_from_the_shipped_expert(tmp_path):
    tasks = {"further": {"far": {"goal_y": [1.5, 2]}}}
    dataset = collected(tmp_path, env="point_goal", tasks=tasks, collect={"ood_oracle_steps": 3000})
    assert dataset.is_shipped and dataset.policies("ood_far")["oracle"].mean() > 15


@pytest.mark.parametrize(
    ("settings", "policies", "tasks"),
    [
        ({}, "shipped", 200),
        ({"collect": {"policies": "trained"}}, "trained", 20),
        ({"collect": {"learner": {"batch": 64}}}, "trained", 20),
        ({"tasks": {"train": {"mass": [1, 2]}}}, "trained", 20),
        ({"env": "my_module:MyFamily"}, "trained", 20),
    ],
)
def test_when_a_collector_is_trained(settings, policies, tasks):
    config = build_config({"env": "hopper_param"}, settings)
    assert (config.collect.policies, config.tasks.train_count) == (policies, tasks)


def test_the_recipes_code_makes_an_expert(shipping, tmp_path, monkeypatch):
    recipe = {"steps": 12000, "num_envs": 10, "steps_per_update": 10, "n_step": 1, "told": [0, 1]}
    recipe["learner"] = {"discount": 0.8, "batch": 64, "learning_rate": 3e-3}
    monkeypatch.setitem(
        shipping.RECIPES, "point_goal", {"train": recipe, "ood": {"start": "train", "steps": 0, "ppo_steps": 100_000}}
    )
    dataset = Dataset(build_config({"env": "point_goal"}))
    for name, path in zip(("iid", "ood"), shipping.remake("point_goal", tmp_path), strict=True):
        assert reference_returns(dataset.job(name), read_checkpoints(path, 1))["oracle"].mean() > 18


def test_controls_against_values_worked_out_by_hand():
    records = [{"no_context_return": x, "wrong_context_return": -x} for x in (1, 2, 3)]
    found = controls([2, 4, 6], [9, 10, 11], records)
    assert [*found.values()] == pytest.approx([2, -2, 2, 1 / 3**0.5, 2 / 8])
    assert controls([2, 4, 6], [9, 2, -2], records)["gap_closed"] is None


def test_the_context_helps_where_the_task_matters_and_the_report_says_so(point_run):
    found = results(point_run)
    rows = {row["condition"]: row for row in found["rows"] if row["default"] and row["real_steps"]}
    for row in rows.values():
        assert row["return"] > row["no_context_return"] + 5 and row["return"] > row["wrong_context_return"] + 3
        assert row["gap_closed"] > 0.7
    assert rows["iid"]["no_context_return"] == rows["behavior_ood"]["no_context_return"]
    assert "In iid, behavior_ood, task_ood, the context helped." in (point_run / "report.html").read_text()
    errors = found["model"]["iid"]["context_errors"]
    assert [*errors] == ["0", "10", "50"] and errors["50"] < 0.1 * errors["0"]


@pytest.mark.filterwarnings("ignore::metamodel.OutOfDepthWarning")
def test_pooled_makes_nothing_of_its_context(tmp_path, capsys):
    command("train", *POINT, "--method", "pooled", "--out", tmp_path)
    assert "the context made no measurable difference" in " ".join(capsys.readouterr().out.split())
    assert [row[4] for row in controls_sheet(results(tmp_path)).rows] == ["0.0 ± 0.0"] * 3
    model = metamodel.load(tmp_path)
    torch.testing.assert_close(
        *(x.step([0, 0], [1, 1]) for x in (model.condition(), model.condition(**point_context())))
    )


def test_no_context_is_the_average_training_task(point_model):
    agent, obs = point_model.agent(point_model.condition()), np.zeros(2)
    for _ in range(10):
        obs = obs + 0.2 * agent.act(obs)
    assert obs == pytest.approx([-0.25, 0], abs=0.15)
    with pytest.raises(metamodel.MetamodelError, match="lacks next_obs"):
        point_model.condition(**point_context() | {"next_obs": None})


def test_a_wrong_context_never_comes_from_the_same_task(tmp_path):
    sizes = {"tasks": {"test_count": 4}, "collect": {"steps": 1, "checkpoints": 1}}
    (trial,) = trials(collected(tmp_path, env="cheetah_dir", **sizes), "iid", 0)
    assert (trial.tasks[trial.other_tasks()] == -trial.tasks).all()


def test_every_test_range_is_scored_and_none_changes_what_is_learned(tmp_path, monkeypatch):
    """Other test tasks, from other ranges, leave the weights and all that validation chose as they were."""
    others = [
        "test_count=3",
        "ood.goal_x=[2,3]",
        "further.one.goal_x=[4,4]",
        "further.one.goal_y=[4,4]",
        "move_all=true",
    ]
    for name, settings in (("usual", []), ("other", others)):
        monkeypatch.setenv("METAMODEL_CACHE", str(tmp_path / f"{name} cache"))
        command("train", *POINT, *(f"--set=tasks.{each}" for each in settings), "--out", tmp_path / name)
    usual, other = outcome(tmp_path / "usual"), outcome(tmp_path / "other")
    assert (usual["weights"], usual["metrics"]) == (other["weights"], other["metrics"])
    assert metamodel.load(tmp_path / "usual").thresholds == metamodel.load(tmp_path / "other").thresholds
    # All tasks of this range are the same, so its wrong contexts come from tasks in range.
    (row,) = (row for row in other["results"]["rows"] if row["default"] and row["condition"] == "task_ood_one")
    assert row["wrong_context_return"] != row["return"] and row["random_return"] < -50
