"""A real robot's logs, which have no rewards: its page of the manual, judging on more logs, and going on from a run."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from doc_blocks import ROOT, run_page
from small_runs import command, refusal, results
from tiny import with_settings

import metamodel
from metamodel.report.prediction_tables import verdict

pytestmark = pytest.mark.filterwarnings("ignore::metamodel.OutOfDepthWarning")

HUSKY = ROOT / "examples" / "husky.csv"
COLUMNS = {"obs": ["yaw_rate", "current_*"], "action": ["wheel_*"], "task": "terrain", "episode": "run"}
BRIEF = {"policy": {"updates": 8}, "imagination": {"updates": 0}, "tasks": {"validation_count": 2}, "quiet": True}


@pytest.fixture(scope="module")
def husky():
    """The start of each run."""
    return pd.read_csv(HUSKY).groupby(["terrain", "run"]).head(120)


def test_the_page_ends_with_an_agent_that_holds_its_yaw_rate(husky, tmp_path):
    husky.to_csv(tmp_path / "some.csv", index=False)
    small = "updates = 300\nwidth = 32\ndepth = 2\n[policy]\nupdates = 100\n[adapt]\ndyna_updates = 5"
    small += "\n[tasks]\nvalidation_count = 2"
    changes = {"examples/husky.csv": "some.csv", "updates = 1_500\nwidth = 64\ndepth = 2": small}
    page = run_page("docs/real-logs.md", tmp_path, changes | {"--out runs": "--workers 0 --out runs"})
    assert np.mean(page["yaw_rates"][20:]) == pytest.approx(0.3, abs=0.05)
    assert [*results(tmp_path / "runs/husky")["predictions"]["held_out"]["tasks"]] == ["ice"]
    assert "yaw_rate" in (tmp_path / "runs/husky/report.html").read_text(encoding="utf-8")

    alone = (
        "import sys, torch; torch.export.load('policy.pt2').module()(torch.zeros(3)); print('metamodel' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", alone], cwd=tmp_path, env=os.environ).strip() == b"False"


@pytest.fixture(scope="module")
def dry_run(husky, tmp_path_factory):
    folder, sizes = tmp_path_factory.mktemp("dry") / "run", {"updates": 240, "width": 32, "depth": 2}
    dry = husky[husky.terrain.isin(["asphalt", "flooring"])]
    metamodel.train(folder, data=dry, columns=COLUMNS, model=sizes, tensorboard=True, **BRIEF)
    return folder


def yaw_errors(run, frame, folder):
    """Of each predictor, by task."""
    folder.mkdir()
    frame.to_csv(folder / "logs.csv", index=False)
    command("evaluate", run, "--data", folder / "logs.csv", "--out", folder / "scored")
    tasks = results(folder / "scored")["predictions"][str(folder / "logs.csv")]["tasks"]
    return {task: {name: columns[0] for name, columns in own["rms"]["6"].items()} for task, own in tasks.items()}


def test_new_logs_are_scored_beside_the_baselines(dry_run, husky, tmp_path, capsys):
    ice = husky[husky.terrain == "ice"]
    errors = yaw_errors(dry_run, ice, tmp_path / "ice")["ice"]
    runs = [rows.yaw_rate.to_numpy() for _, rows in ice.groupby("run")][1::2]
    unchanged = np.concatenate([(run[6:] - run[:-6])[::3] for run in runs])
    assert errors["no_change"] == pytest.approx(np.sqrt(np.mean(unchanged**2)), rel=1e-3)
    assert errors["linear_ridge"] < errors["linear"]
    assert errors["model"] < 1.05 * min(errors["arx"], errors["linear_ridge"])
    assert "On ice, " in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("ours", "said"),
    [
        ([1, 1], "no baseline beats the model"),
        ([1, 2.1], "the model is best overall, but a baseline beats it in b."),
        ([4, 4], 'the baseline "ARX" beats the model, with 50.0% of its error'),
    ],
)
def test_the_verdict_names_the_winner(ours, said):
    errors = {"model": ours, "no_change": [9, 9], "arx": [2, 2]}
    task = {"rms": {"6": errors}, "coverage_90": {"6": [0.9, 0.9]}, "trained_on": False, "novelty_score": 0}
    assert said in verdict({"horizon": 6, "columns": ["a", "b"], "spread": [1, 1], "tasks": {"ice": task}})


def test_going_on_learns_new_tasks_and_keeps_the_old(tmp_path):
    """A motor's gain is positive in the old tasks, and the new ones drift with the square of the state instead."""
    rng = np.random.default_rng(0)

    def log(gain, drift):
        obs, action = rng.uniform(-1, 1, (2, 600, 1))
        next_obs = obs + gain * action + drift * obs**2 + 0.01 * rng.normal(size=obs.shape)
        return {"obs": obs, "action": action, "next_obs": next_obs, "truncated": np.arange(600) % 20 == 19}

    def error(model, task):
        dynamics = with_settings(model, correct=False).condition(task["obs"], task["action"], None, task["next_obs"])
        return np.abs(dynamics.step(task["obs"], task["action"]).next_obs.numpy() - task["next_obs"]).mean()

    sizes = {"updates": 400, "width": 32, "depth": 2, "learning_rate": 0.01}
    old = metamodel.train(tmp_path / "old", data=[log(0.5, 0), log(1, 0)], model=sizes, **BRIEF)
    before, more = (tmp_path / "old" / "model.safetensors").read_bytes(), [log(0.7, 0.5), log(0.7, 1)]
    new = metamodel.train(tmp_path / "new", data=more, start=tmp_path / "old", **BRIEF)
    assert new.config.model.updates == 100
    assert error(new, log(0.7, 1)) < 0.5 * error(old, log(0.7, 1))
    assert error(new, log(0.5, 0)) < 0.04
    assert "another --out" in refusal("train", "--data", HUSKY, "--from", tmp_path / "old", "--out", tmp_path / "old")
    assert (tmp_path / "old" / "model.safetensors").read_bytes() == before


def test_with_no_reward_from_either_source_the_agent_says_what_it_needs(dry_run):
    model = metamodel.load(dry_run)
    with pytest.raises(metamodel.MetamodelError, match="reward=lambda"):
        model.agent()
    with pytest.raises(metamodel.MetamodelError, match="must return a tensor"):
        model.agent(reward=lambda obs, action, next_obs: next_obs)


def test_tensorboard_gets_the_learning_curves(dry_run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    curve = EventAccumulator(str(Path(dry_run, "tensorboard"))).Reload().Scalars("model/loss")
    assert curve[-1].step == 240 and curve[-1].value < curve[0].value
