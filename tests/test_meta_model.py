"""The public surface, on a trained `point_goal` run."""

import json
from dataclasses import replace

import numpy as np
import pytest
from tiny import GOAL, best_return, play, point_context, point_env, point_return, with_settings

import metamodel
from metamodel.eval.validate import choose_planner, choose_policy
from metamodel.train.policy import Candidates

FAR = (1.6, -0.6)  # training goals end at x = 0.5


def test_the_run_scores_well_in_every_condition(point_run):
    results = json.loads((point_run / "results.json").read_text())
    scores = {row["condition"]: row["normalised_score"] for row in results["rows"] if row["default"]}
    assert min(scores["iid"], scores["behavior_ood"], scores["task_ood"]) > 0.8
    assert results["model"]["iid"]["error"] < 0.1 * results["model"]["iid"]["wrong_context_error"]
    assert results["warning_auroc"] > 0.85


@pytest.mark.parametrize("planner", ["policy", "guided", "mpc"])
def test_each_planner_is_near_the_best_possible(point_model, point_dynamics, planner):
    assert point_return(point_model.agent(point_dynamics, planner).act) > best_return(GOAL) - 2.5


def test_fitting_reaches_a_goal_far_outside_the_range(point_model):
    with pytest.warns(metamodel.OutOfDepthWarning):
        dynamics = point_model.condition(**point_context(FAR))
    plain = with_settings(point_model, fit=False, dyna_updates=0)
    encoded = plain.dynamics([plain.infer(dynamics.context)]).for_user(dynamics.context)
    adapted = point_return(point_model.agent(dynamics).act, FAR)
    assert adapted > best_return(FAR) - 7
    assert adapted > point_return(plain.agent(encoded).act, FAR) + 7


def test_an_agent_with_no_context_finds_the_goal_itself(point_model):
    agent, returns = point_model.agent(), []
    for seed in range(2):
        agent.reset()
        returns.append(play(point_env(), agent.act, seed, agent.observe)["reward"].sum())
    assert returns[0] > best_return(GOAL) - 7
    assert returns[1] > best_return(GOAL) - 2.5


@pytest.mark.filterwarnings("ignore::metamodel.OutOfDepthWarning")
@pytest.mark.parametrize("length", [1, 3, 2000])
def test_contexts_of_any_length(point_model, length):
    context = {name: column[np.arange(length) % 25] for name, column in point_context().items()}
    step = point_model.condition(**context).step([0.0, 0.0], [1.0, -1.0])
    assert step.next_obs.tolist() == pytest.approx([0.2, -0.2], abs=0.02)
    assert step.reward.isfinite()


def test_a_saved_model_loads_whole(point_model, point_dynamics, tmp_path):
    point_model.save(tmp_path / "model.safetensors")
    loaded = metamodel.load(tmp_path)
    dynamics = loaded.condition(**point_context())
    assert (loaded.config, loaded.thresholds) == (point_model.config, point_model.thresholds)
    assert point_return(loaded.agent(dynamics).act) == point_return(point_model.agent(point_dynamics).act)


@pytest.mark.parametrize("offset", [0, -1000, 1000])
@pytest.mark.parametrize(
    ("cloned", "familiar", "unfamiliar"), [(100, "wide", "wide"), (120, "clone", "wide"), (200, "clone", "clone")]
)
def test_validation_returns_choose_the_radius_and_the_policy(point_model, cloned, familiar, unfamiliar, offset):
    data = point_model.memory.data
    model = replace(point_model, clone="clone")
    model.memory = replace(model.memory, data=data._replace(reward=0 * data.reward + offset / 10))
    policies = Candidates("clone", {1: "narrow", 2: "wide", 4: "wider"})
    choose_policy(model, policies, cloned + offset, {1: 90 + offset, 2: 110 + offset, 4: offset}, steps=10)
    near = point_model.estimator.average_task
    far = near._replace(novelty=near.novelty._replace(score=2))
    assert [*map(model.offline_policy, (near, far))] == [familiar, unfamiliar]
    assert model.radius == (1 if unfamiliar == "clone" else 2)


def test_the_policy_is_the_default_planner_unless_it_loses_clearly():
    policy = np.linspace(100, 600, 10)  # tasks differ by far more than planners do
    one_stroke_of_luck = np.where(np.arange(10) == 0, 600, policy - 20)
    assert one_stroke_of_luck.mean() > policy.mean()
    assert choose_planner({"policy": policy, "guided": one_stroke_of_luck}) == "policy"
    assert choose_planner({"policy": policy, "guided": policy * 1.05}) == "guided"
    assert choose_planner({"policy": policy, "mpc": policy + 1}) == "mpc"
