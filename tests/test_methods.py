"""Each method learns the tiny family, and needs the right context to do so."""

from functools import cache

import numpy as np
import pytest
import torch
from doc_blocks import ROOT
from small_runs import POINT, command, outcome, refusal, results
from tiny import GOAL, play, point_context, point_env, point_return

import metamodel
from metamodel.collect.dataset import Dataset
from metamodel.config import BACKBONES, Config, ModelSettings
from metamodel.config_files import build_config, overlay
from metamodel.data.logs import Logs, Transitions
from metamodel.data.sampler import episode_returns
from metamodel.methods.registry import OBJECTIVES
from metamodel.model.domain import Domain
from metamodel.run.folder import Run
from metamodel.train import rounds
from metamodel.train.model_free import learn_encoder

OPPOSITE = (0.4, -0.7)
SHORT = {"model": {"updates": 300}, "evaluation": {"controls": False, "few_shot": False}} | {
    learner: {"updates": 400} for learner in ("policy", "transformer", "macaw")
}
CASES = {
    **{name: {"method": name} for name in (*OBJECTIVES, *BACKBONES)},
    "corro with noise": {"method": "corro", "objective": {"negatives": "noise"}},
    "brac": {"policy": {"updates": 500, "regulariser": "brac"}},
    "a user's own": {"method": "my_objective:RewardPrediction"},
}


@cache
def random_return():
    rng = np.random.default_rng(0)
    return np.mean([point_return(lambda obs: rng.uniform(-1, 1, 2)) for _ in range(10)])


def context_at(goal, seed):
    """By a noisy policy that heads for the goal, like those of the logs."""
    rng = np.random.default_rng(seed)
    return play(point_env(goal), lambda obs: np.clip(4 * (goal - obs) + rng.normal(0, 0.3, 2), -1, 1), seed)


def earned(model, goal):
    """At `GOAL`, by an agent whose contexts came from `goal`."""
    return np.mean([point_return(model.agent(model.condition(**context_at(goal, seed))).act) for seed in range(4)])


@pytest.mark.parametrize("case", CASES)
def test_each_method_learns_and_is_misled_by_the_wrong_context(case, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    model = metamodel.train(tmp_path, env="point_goal", model_free=True, quiet=True, **SHORT | CASES[case])
    (row,) = [row for row in results(tmp_path)["rows"] if row["condition"] == "iid"]
    assert row["normalised_score"] > 0.4
    assert earned(model, GOAL) > max(earned(model, OPPOSITE), random_return()) + 10


@pytest.mark.filterwarnings("ignore::metamodel.OutOfDepthWarning")
def test_a_meta_model_on_another_objectives_z_serves_every_planner(tmp_path):
    settings = SHORT | {"model": {"updates": 400}, "adapt": {"dyna_updates": 0}}
    settings |= {"imagination": {"updates": 100}, "tasks": {"train_count": 12, "test_count": 3, "validation_count": 2}}
    model = metamodel.train(tmp_path, env="point_goal", method="unicorn-sup", quiet=True, **settings)
    assert min(row["normalised_score"] for row in results(tmp_path)["rows"] if row["condition"] == "iid") > 0.6
    assert earned(model, GOAL) > earned(model, OPPOSITE) + 10


@pytest.mark.parametrize("seed", range(2))
def test_shifted_behaviour_misleads_focal_more_than_unicorn_ss(seed, tmp_path):
    """The reward is the task times the state. Each task's policy repeats an action of its own, which has no effect.

    z is one number. With more, UNICORN-SS's FOCAL term would fill the spare ones with behaviour too.
    """
    generator, tasks = torch.Generator().manual_seed(seed), torch.linspace(-1, 1, 8)

    def rows(task, policy, count):
        obs, noise, luck = torch.randn(3, count, 1, generator=generator)
        ends = torch.arange(count) % 50 == 49
        reward = task * obs[:, 0] + 0.1 * luck[:, 0]
        return Transitions(obs, policy + 0.2 * noise, reward, obs, torch.zeros_like(ends), ends)

    policies = tasks[torch.randperm(len(tasks), generator=generator)]
    logs = Logs.of([rows(task, policy, 1000) for task, policy in zip(tasks, policies, strict=True)])
    domain, misled = Domain.of(logs.data, generator), {}
    config = Config(
        seed=seed, model=ModelSettings(updates=400, width=32, z_size=1, encoder_width=32, tasks_per_batch=8)
    )
    for name in ("focal", "unicorn-ss"):
        (tmp_path / name).mkdir()
        encoder = learn_encoder(Run(tmp_path / name, config, True), OBJECTIVES[name], domain, logs)
        z = torch.stack([torch.stack([encoder(domain, rows(task, each, 400)) for each in tasks]) for task in tasks])
        by_task, by_behaviour = z.mean(1).var(), z.mean(0).var()
        misled[name] = by_behaviour / (by_behaviour + by_task)
    assert misled["focal"] > 0.2
    assert misled["unicorn-ss"] < misled["focal"] / 2


@pytest.mark.parametrize(
    "flags",
    [
        ["--method", "corro", "--set", "policy.regulariser=brac"],
        ["--method", "supervised", "--model-free"],
        ["--method", "focal-dt"],
        ["--method", "macaw"],
    ],
    ids=lambda flags: flags[1],
)
def test_a_method_resumes_to_the_same_result(flags, tmp_path, monkeypatch):
    sizes = ["transformer.updates=8", "macaw.updates=8", 'evaluation.planners=["policy"]']
    words = ["train", *POINT, *flags, *(word for size in sizes for word in ("--set", size)), "--out"]
    command(*words, tmp_path / "whole")
    save, saves = Run.save, []

    def save_and_stop(run, stage, *state):
        save(run, stage, *state)
        saves.append(stage)
        if len(saves) % 3 == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(rounds, "SAVE_INTERVAL", 0)
    monkeypatch.setattr(Run, "save", save_and_stop)
    while not (tmp_path / "stopped" / "results.json").exists():
        try:
            command(*words, tmp_path / "stopped")
        except SystemExit as stop:
            assert stop.code == 130
    assert len(saves) > 3
    assert outcome(tmp_path / "stopped") == outcome(tmp_path / "whole")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model-free", "--set", 'evaluation.planners=["mpc"]'], "mpc planner searches in a model"),
        (["--method", "macaw", "--set", "model_free=false"], "can only run model-free"),
        (["--method", "pearl"], "unknown method 'pearl'; choose from unicorn-ss"),
        (["--method", "json:JSONDecoder"], "not a subclass of metamodel.methods.Objective"),
        (["--method", "metamodel.methods:Objective"], "must define loss"),
        (["--quality", "medium", "--set", "collect.checkpoints=2"], "3 checkpoints or more"),
    ],
)
def test_senseless_combinations_are_refused_before_any_work(flags, cause, tmp_path):
    assert cause in refusal("train", "--env", "point_goal", *flags, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.draws
def test_a_model_free_run_has_no_dynamics_and_csro_starts_at_random(tmp_path):
    command(
        "train",
        *POINT,
        "--method",
        "csro",
        "--model-free",
        "--set",
        'evaluation.planners=["policy"]',
        "--out",
        tmp_path,
    )
    command("evaluate", tmp_path, "--workers", 0)
    assert "model-free" in refusal("evaluate", tmp_path, "--planner", "guided")
    model = metamodel.load(tmp_path)
    with pytest.raises(metamodel.MetamodelError, match="no dynamics to step"):
        model.condition(**point_context()).step([0, 0], [0, 0])
    agent = model.agent()
    jumps = np.abs(np.diff(play(point_env(), agent.act, 0, agent.observe)["action"], axis=0)).mean(1)
    assert jumps[:9].mean() > 0.4 > 2 * jumps[10:].mean()


def test_qualities_are_of_equal_size_and_in_order(point_model):
    def cut(quality):
        return Dataset(overlay(point_model.config, {"quality": quality})).cut.logs

    logs = {quality: cut(quality) for quality in ("random", "medium", "expert", "mixed")}
    assert {tuple(each.offsets.diff().tolist()) for each in logs.values()} == {(100,) * 20}
    rewards = {quality: each.data.reward.mean() for quality, each in logs.items()}
    assert rewards["random"] < rewards["mixed"] < rewards["expert"]
    assert episode_returns(logs["random"]).mean() < episode_returns(logs["medium"]).mean()
    mixed = logs["mixed"].data
    assert mixed.truncated[:-1][(mixed.next_obs[:-1] != mixed.obs[1:]).any(1)].all()


def test_the_paper_preset_says_how_long_it_will_take(tmp_path, monkeypatch, capsys):
    config = build_config({"env": "hopper_param", "preset": "paper"})
    assert (config.model.z_size, config.policy.updates, config.policy.regulariser) == (40, 200_000, "brac")
    monkeypatch.setattr("metamodel.run.pipeline.trained", lambda *_: exit("error: work began"))
    refusal("train", "--env", "point_goal", "--preset", "paper", "--workers", 0, "--out", tmp_path)
    assert "hours on this CPU" in capsys.readouterr().err
