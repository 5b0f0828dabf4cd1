"""Logs whose plain reading would be wrong, and projects that have moved."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from small_runs import POINT, SIZE, SMALL, command, refusal, results
from test_data_reading import assert_holds, episodes, split, write_unicorn

import metamodel
from metamodel.collect.benchmark import Benchmark
from metamodel.collect.simulators import Simulators, random_actions
from metamodel.config import ColumnSettings
from metamodel.config_files import build_config, read_table
from metamodel.data.arrays import logs_from_arrays
from metamodel.data.doubts import ReadingWarning, noting_doubts
from metamodel.data.logs import Logs
from metamodel.data.reading import read_logs
from metamodel.run.agreement import check_agreement
from metamodel.run.sources import read_own


def walk(*lengths, seed=0):
    """D4RL's keys without next_observations or timeouts. Episodes under 20 steps are terminated."""
    rng = np.random.default_rng(seed)
    obs = np.concatenate([rng.normal(size=2) + rng.uniform(-0.1, 0.1, (length, 2)).cumsum(0) for length in lengths])
    terminals = np.isin(np.arange(len(obs)), (np.cumsum(lengths) - 1)[np.less(lengths, 20)])
    return {"observations": obs, "actions": obs, "rewards": obs[:, 0], "terminals": terminals}


@pytest.mark.parametrize("lengths", [[20] * 10, [20, 20, 7, 20, 20, 20, 13, 20, 20], [50, 50], [55, 24, 31, 47]])
@pytest.mark.parametrize("form", ["arrays", "arrays with next_obs", "tables"])
def test_resets_are_found_where_nothing_flags_them(lengths, form):
    tasks, columns = [walk(*lengths, seed=seed) for seed in range(3)], ColumnSettings()
    if form == "arrays with next_obs":
        tasks = [{key: x[:-1] for key, x in task.items()} | {"next_obs": task["observations"][1:]} for task in tasks]
    elif form == "tables":
        tasks = [pd.DataFrame(np.c_[task["observations"], task["rewards"], task["terminals"]]) for task in tasks]
        columns = ColumnSettings(("0", "1"), ("2",), terminated="3")
    with noting_doubts() as doubts:
        logs = read_own(tasks, columns, allow_pickle=False).logs
    assert (logs.episodes[1] + 1).tolist() == lengths * 3
    assert int(logs.data.terminated.sum()) == 3 * sum(length < 20 for length in lengths)
    assert f"data[0]: row {lengths[0] - 1} and 2 more: the state leaps here" in doubts[0]


def bouncing_ball():
    height, speed, path = 1.0, 0.0, []
    for _ in range(300):
        path.append((height, speed))
        speed = speed - 0.1 if height + 0.01 * speed > 0 else -0.8 * speed
        height += 0.01 * speed
    return np.array(path)


ROW = np.arange(300)
UNBROKEN = {
    "a walk": walk(300)["observations"],
    "impacts": bouncing_ball(),
    "an angle that wraps": ROW % 60 * np.pi / 30,
    "a set point's steps": np.c_[walk(300)["rewards"], ROW // 50],
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", UNBROKEN)
def test_one_long_episode_is_not_cut(kind):
    task = {"obs": UNBROKEN[kind], "action": np.sin(ROW), "terminated": 0 * ROW}
    assert logs_from_arrays([task]).episodes[1].tolist() == [299]


@pytest.mark.parametrize("pascals", [1, 1e5])
def test_a_press_keeps_every_row_in_any_unit(pascals):
    on = ROW % 50 >= 42
    pressure = pascals * (1 + 12 * on + np.random.default_rng(0).normal(0, 0.02, 300))
    task = {"obs": pressure, "action": np.roll(on, -1), "terminated": 0 * ROW}
    assert logs_from_arrays([task]).episodes[1].tolist() == [299]


def test_resets_are_found_among_switched_commands():
    task = walk(55, 24, 31, 47) | {"actions": (ROW[:157] + 1) // 11 % 2}  # two switches fall on resets
    with pytest.warns(ReadingWarning, match="as at a reset"):
        assert (logs_from_arrays([task]).episodes[1] + 1).tolist() == [55, 24, 31, 47]


def test_what_was_read_and_what_was_left_out_reach_the_user_and_the_report(tmp_path):
    tasks = [walk(*[20] * 4, seed=seed) | {"timeouts": np.arange(80) % 20 == 19} for seed in range(2)]
    tasks = [task | {"actions": np.random.default_rng(0).normal(size=(80, 2))} for task in tasks]
    tasks[0]["rewards"] = np.where(np.arange(80) == 18, 65535, tasks[0]["rewards"])
    with pytest.warns(ReadingWarning, match="reward at step 18: 65535 is a glitch"):
        metamodel.train(tmp_path, data=tasks, quiet=True, **read_table(SMALL))
    assert "2 tasks, 151 transitions, 8 episodes of 18 to 19 steps, 0 of them" in (tmp_path / "log.txt").read_text()
    assert "65535 is a glitch" in (tmp_path / "report.html").read_text()


@pytest.mark.filterwarnings("error")
def test_changes_that_float32_cannot_hold_are_refused():
    task = walk(300)
    assert logs_from_arrays([task | {"observations": task["observations"] * [1, 1e-9] + [5000, 0.1]}]).data.size == 299
    with pytest.raises(metamodel.MetamodelError, match=r"column 1 lies near 5800000 .* Subtract its offset"):
        logs_from_arrays([task | {"observations": task["observations"] + [0, 5.8e6]}])


def test_macaws_episodes_are_turned_round(tmp_path):
    task = episodes(10, 4, 10, 7)
    stored = {name: np.concatenate([episode[name][::-1] for episode in split(task)]) for name in task}
    for name in "ab":
        with h5py.File(tmp_path / f"{name}.hdf5", "w") as file:
            file.update(obs=stored["obs"], actions=stored["action"], next_obs=stored["next_obs"])
            file.update(dict.fromkeys(("rewards", "mc_rewards"), stored["reward"][:, None]))
            file["terminals"] = (stored["terminated"] | stored["truncated"])[:, None]
    with pytest.warns(ReadingWarning) as caught:
        assert_holds(read_logs(tmp_path)[0], [task, task])
    assert "stored backwards" in str(caught[0].message)


def test_unicorns_short_episodes_are_falls_though_nothing_flags_them(tmp_path):
    tasks = [episodes(4, 10, 7), episodes(10, 3, 10, seed=1)]
    for name, task in zip("ab", tasks, strict=True):
        write_unicorn(tmp_path / name, task, terminals=np.zeros(len(task["obs"])))
    with pytest.warns(ReadingWarning, match="3 episodes under 10 steps are taken as terminated"):
        assert_holds(read_logs(tmp_path)[0], tasks)


@pytest.mark.parametrize(
    ("env", "pearls"),
    [
        ("hopper_param", lambda rows: rows.reward + 1),
        ("ant_dir", lambda rows: rows.reward + 1 - 0.5 * rows.action.square().sum(-1)),
        ("point_goal", lambda rows: 3 * rows.reward),
    ],
)
def test_logs_with_another_reward_or_other_endings_are_refused(env, pearls):
    benchmark, others = (Benchmark.of(build_config({"env": env, "tasks": {"seed": seed}})) for seed in (0, 1))
    family = benchmark.family
    played = Simulators(family, others.tasks["iid"][:2]).episodes(random_actions(family, torch.Generator()), [0, 1])
    with noting_doubts() as doubts:
        check_agreement("logs", env, Logs.of(played), benchmark)
    assert doubts == []
    with pytest.raises(metamodel.MetamodelError, match="2 rows end, or fail to end"):
        check_agreement("logs", env, Logs.of([rows._replace(terminated=rows.truncated) for rows in played]), benchmark)
    with pytest.raises(metamodel.MetamodelError, match=f"the rewards differ from {env}'s"):
        check_agreement("logs", env, Logs.of([rows._replace(reward=pearls(rows)) for rows in played]), benchmark)


def test_a_renamed_project_goes_on_with_its_own_data(tmp_path, monkeypatch):
    (tmp_path / "old").mkdir()
    monkeypatch.chdir(tmp_path / "old")
    train = "train", "--data", "data", *SIZE, "--out", "runs/one"
    Path("study.toml").write_text('data = "data"\n' + SMALL.read_text())
    study = "study", "study.toml", "--workers", 0
    command("collect", *POINT, "--out", "data"), command(*train), command(*study)
    before = results("runs/one")["rows"]
    (tmp_path / "old").rename(tmp_path / "new")
    monkeypatch.setenv("METAMODEL_CACHE", str(tmp_path / "empty"))

    command("evaluate", "runs/one", "--workers", 0), command(*train), command(*study)
    assert results("runs/one")["rows"] == before and len([*Path("runs/study/runs").iterdir()]) == 1
    shutil.move("data", "elsewhere")
    assert "which is gone" in refusal("evaluate", "runs/one", "--workers", 0)
    command("train", "--data", "elsewhere", *train[3:]), command("evaluate", "runs/one", "--workers", 0)
    assert not (tmp_path / "empty").exists()


def test_results_are_not_overwritten_from_other_data(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    command("train", *POINT, "--out=~/run")
    before = results(tmp_path / "run")
    monkeypatch.setenv("METAMODEL_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr("metamodel.collect.behaviour.SCORED_EPISODES", 1)  # as if another CPU had collected it
    assert "from other data" in refusal("evaluate", tmp_path / "run", "--workers", 0)
    assert results(tmp_path / "run") == before
