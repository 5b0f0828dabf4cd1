"""Each command, as a user types it."""

import re
import subprocess
import sys

import pytest
import torch
from small_runs import POINT, SIZE, SMALL, command, outcome, refusal, results, small_run

import metamodel
from metamodel.collect.dataset import Dataset
from metamodel.config_files import read_table
from metamodel.data.reading import read_logs
from metamodel.envs.registry import FAMILIES
from metamodel.report.terminal import NARROW_TEXT, result_sheets
from metamodel.storage import read_tensors, sole_writer

CONDITIONS = ("iid", "behavior_ood", "task_ood")


@pytest.fixture
def run(shared_folder, tmp_path):
    return small_run(shared_folder, tmp_path / "run")


def rows(folder):
    return {(row["condition"], row["planner"]): row for row in results(folder)["rows"]}


@pytest.mark.parametrize("words", [["--help"], ["train", "--help"]])
def test_help_imports_nothing_slow(words):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "metamodel", *words], capture_output=True, text=True
    )
    assert done.returncode == 0 and "usage: metamodel" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "tyro" in imported and imported.isdisjoint({"torch", "numpy", "gymnasium", "mujoco", "ray", "matplotlib"})


def test_a_run_folder_holds_what_scripts_rely_on(run):
    names = {"config.toml", "model.safetensors", "metrics.jsonl", "results.json", "report.html", "log.txt"}
    names |= {"sweep.json", "sweep.csv", "tables"}
    assert {path.name for path in run.glob("[!.]*")} - {"figures"} == names
    default, table = results(run)["default_planner"], rows(run)
    assert table.keys() == {(name, planner) for name in CONDITIONS for planner in ("policy", "mpc")} | {
        ("few_shot_0", default)
    }
    for (condition, planner), row in table.items():
        assert (row["env"], row["method"], row["seed"]) == ("point_goal", "unicorn-ss", 0)
        assert row["default"] == (planner == default)
        assert row["real_steps"] == (25 if condition in CONDITIONS else 0)
        assert row["return"] == pytest.approx(sum(row["task_returns"]) / 2)
        assert {"oracle_return", "random_return"} <= row.keys()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["train"], "give --env"),
        (["train", "--env", "hopper"], "unknown family 'hopper'; choose from hopper_param"),
        (["train", *POINT, "--split", "hard"], "unknown split 'hard'; choose from ood, paper"),
        (["train", *POINT, "--method", "maml"], "choose from unicorn-ss"),
        (["train", *POINT, "--seed", -1], "seed must be 0 or more"),
        (["train", *POINT, "--episodes", -1], "episodes must be 0 or more"),
        (["train", *POINT, "--set", "model.update=5"], "did you mean model.updates?"),
        (["train", *POINT, "--set", "model.updates"], "key=value"),
        (["train", *POINT, "--set", "tasks.train.goal_x=[0,1]"], "overlaps the training range"),
        (["train", *POINT, "--device", "gpu"], "cannot use the device 'gpu'"),
        (["train", *POINT, "--device", "cuda:99"], "cannot use the device 'cuda:99'"),
        (["train", *POINT, "--ray-address", "auto"], "HOST:PORT"),
        (["train", "--env", "point_goal", "--workers", -1], "workers must be 0 or more"),
        (["train", "--config", "absent.toml"], "cannot read absent.toml"),
        (["train", "--data", "absent"], "absent does not exist"),
        (["train", *POINT, "--out", "/dev/null/run"], "cannot write to /dev/null/run"),
        (["collect", "--out", "data"], "collect needs --env"),
        (["evaluate", "absent"], "absent is not a run folder"),
        (["report", "absent"], "not a finished run"),
    ],
)
def test_mistakes_get_one_line_and_leave_nothing(tmp_path, monkeypatch, words, cause):
    monkeypatch.chdir(tmp_path)
    assert cause in refusal(*words)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("words", [["fit"], ["train", "--preset", "huge"], ["evaluate", "run", "--planner", "best"]])
def test_unknown_words_are_usage_errors(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        command(*words)
    assert words[-1] in capsys.readouterr().err


def test_python_callers_get_the_same_errors(tmp_path):
    with pytest.raises(metamodel.MetamodelError, match="unknown family 'hopper'"):
        metamodel.train(tmp_path, env="hopper")
    with pytest.raises(metamodel.MetamodelError, match="not a run folder"):
        metamodel.load(tmp_path)


def test_envs_lists_every_family_with_its_ranges(capsys):
    command("envs")
    text = capsys.readouterr().out
    assert [line for line in text.splitlines() if line in FAMILIES] == list(FAMILIES)
    assert "speed 0 to 2" in text and "speed 2.5 to 3" in text and "no OOD tasks" in text


def test_a_run_whose_report_fails_keeps_its_results_and_ends_with_an_error(run, tmp_path, monkeypatch, capsys):
    out = tmp_path / "new"
    with monkeypatch.context() as broken:
        broken.setattr("metamodel.report.page._images", lambda *_: 1 / 0)
        for words in (("train", *POINT, "--out", out), ("report", out)):
            assert "are stored, but their report could not be written (ZeroDivisionError" in refusal(*words)
            assert "What the context was worth" in capsys.readouterr().out
        with pytest.raises(metamodel.MetamodelError, match="report could not be written"):
            metamodel.train(out, env="point_goal", **read_table(SMALL))
    assert outcome(out) == outcome(run) and not (out / "report.html").exists()
    assert "Traceback" in (out / "log.txt").read_text()
    command("report", out)
    assert (out / "report.html").exists()


@pytest.mark.parametrize("is_terminal", [False, True])
def test_no_cell_is_cropped_however_narrow_the_output(run, monkeypatch, capsys, is_terminal):
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setattr("rich.console.Console.is_terminal", is_terminal)
    command("report", run)
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    for sheet in result_sheets(results(run)):
        assert sheet.rows and all(" ".join(row).split() in lines for row in sheet.rows if len(row[0]) <= NARROW_TEXT)


def test_there_is_no_score_where_the_oracle_is_no_better_than_random(tmp_path, monkeypatch, capsys):
    policies = Dataset.policies

    def with_a_lucky_oracle(dataset, name):
        found = policies(dataset, name)
        return found | {"oracle": found["random"] + torch.tensor([0.3, -0.1])} if name == "ood" else found

    monkeypatch.setattr(Dataset, "policies", with_a_lucky_oracle)
    command("train", *POINT, "--out", tmp_path)
    for row in rows(tmp_path).values():
        assert row["oracle_return"] > row["random_return"]
        assert (row["normalised_score"] is None) == (row["tasks"] == "task_ood")
        assert row["tasks"] != "task_ood" or row.get("gap_closed") is None
    for text in (capsys.readouterr().out, (tmp_path / "report.html").read_text(encoding="utf-8")):
        assert re.search("No score in task_ood, few_shot_0: .* did not solve the task", " ".join(text.split()))


def test_evaluate_repeats_and_adds_rows(run):
    before, default = rows(run), results(run)["default_planner"]
    command("evaluate", run, "--planner", "guided", "--workers", 0)
    assert rows(run).keys() - before.keys() == {(name, "guided") for name in CONDITIONS}

    command("evaluate", run, "--planner", default, "--episodes", 1, "--out", run / ".." / "run", "--workers", 0)
    assert {key: rows(run)[key] for key in before} == before
    assert rows(run)["few_shot_1", default]["real_steps"] == 25
    assert "default planner" in refusal("evaluate", run, "--planner", "guided", "--episodes", 1)


def test_evaluate_with_other_settings_leaves_the_run_alone(run, tmp_path):
    before, out = outcome(run), tmp_path / "longer plans"
    assert "--set needs --out" in refusal("evaluate", run, "--set", "mpc.horizon=1")
    assert "model cannot change" in refusal("evaluate", run, "--set", "model.width=8", "--out", out)
    command("evaluate", run, "--set", "mpc.horizon=3", "--planner", "mpc", "--out", out, "--workers", 0)
    assert outcome(run) == before
    assert rows(out)["iid", "mpc"]["return"] != rows(run)["iid", "mpc"]["return"]
    assert ("iid", "policy") not in rows(out) and (out / "report.html").exists()
    assert "mpc.horizon is 3 there and 2 here" in refusal("evaluate", run, "--set", "mpc.horizon=2", "--out", out)


def test_evaluate_cannot_make_an_unfinished_run_look_finished(run):
    (run / "results.json").unlink()
    assert "is not finished" in refusal("evaluate", run, "--planner", "policy")


def test_collect_then_train_needs_no_cache(run, tmp_path, monkeypatch):
    data = tmp_path / "my data"
    for _ in range(2):  # the second time goes over the first
        command("collect", *POINT, "--out", data, "--minari")
    logs, _ = read_tensors(data / "logs.safetensors", "logs")
    torch.testing.assert_close(read_logs(data / "minari")[0].tensors(), logs, rtol=0, atol=0)

    monkeypatch.setenv("METAMODEL_CACHE", str(tmp_path / "empty cache"))
    command("train", "--data", data, *SIZE, "--out", tmp_path / "from data")
    assert outcome(tmp_path / "from data") == outcome(run)
    assert not (tmp_path / "empty cache").exists()

    for change, cause in [("collect.seed=1", "collect.seed is 0 there"), ("tasks.train.goal_y=[0,1]", "goal_y")]:
        assert cause in refusal("train", "--data", data, *SIZE, "--set", change, "--out", tmp_path / "other")
        assert cause in refusal("collect", *POINT, "--set", change, "--out", data)
    assert "already holds something else" in refusal("collect", *POINT, "--out", run)
    with sole_writer(data):
        assert "another process is writing" in refusal("collect", *POINT, "--out", data)
