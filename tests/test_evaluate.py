"""`evaluate` with a user's agent, in a new range or on a pretrained model; and `report` on several runs."""

import csv
import shutil
import sys

import numpy as np
import pytest
from doc_blocks import read_blocks
from pages import Page
from small_runs import command, outcome, refusal, results, small_run

from metamodel.envs.point import PointGoal
from metamodel.storage import read_json, write_json

HERE = ("--workers", 0)
AGENTS = """
import numpy as np
from types import SimpleNamespace

calls = []

def same(model, context):
    return SimpleNamespace(act=model.agent(model.condition(**context), "policy").act)

class Watching:
    def __init__(self, model, context):
        calls.append(("make", {name: column.shape for name, column in context.items()}))
        assert not hasattr(model, "spoilt")
        model.spoilt = True
    def act(self, obs):
        return np.random.uniform(-1, 1, 2)
    def reset(self):
        calls.append(("reset",))
    def observe(self, obs, action, reward, next_obs):
        calls.append(("observe", obs.shape, action.shape, type(reward), next_obs.shape))

def picky(model, context):
    if context and not calls:
        calls.append("once")
        raise KeyError("no luck")
    return SimpleNamespace(act=lambda obs: [0, 0])

def raising(model, context): return SimpleNamespace(act=lambda obs: 1 / 0)
def wide(model, context): return SimpleNamespace(act=lambda obs: np.zeros((1, 2)))
def nan(model, context): return SimpleNamespace(act=lambda obs: [0, np.nan])
def nothing(model, context): pass
def lone(model): pass
"""


@pytest.fixture
def run(shared_folder, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(AGENTS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield small_run(shared_folder, tmp_path / "run")
    sys.modules.pop("mine", None)


def rows(folder):
    return {(row["condition"], row["planner"]): row for row in results(folder)["rows"]}


def test_an_agent_has_the_same_tasks_contexts_starts_and_controls(run, capsys):
    settings = "--set=adapt.dyna_updates=0", "--set=evaluation.sweep_points=0", "--planner=policy"
    command("evaluate", run, "--agent", "mine:same", "--out", "out", *settings, *HERE)
    table = rows("out")
    for condition in ("iid", "behavior_ood", "task_ood"):
        ours, theirs = table[condition, "policy"], table[condition, "mine:same"]
        for key in ("task_returns", "no_context_return", "wrong_context_return", "real_steps", "oracle_return"):
            assert theirs[key] == pytest.approx(ours[key], abs=1e-3), key
        assert not theirs["default"]
    assert "task_ood (mine:same)" in capsys.readouterr().out


@pytest.mark.draws
def test_an_agent_observes_and_is_reset(run):
    words = ("evaluate", run, "--agent", "mine:Watching", "--episodes", 1, *HERE)
    before = rows(run)
    command(*words)
    calls, first = sys.modules["mine"].calls, rows(run)
    episode = [("reset",)] + 25 * [("observe", (2,), (2,), float, (2,))]
    assert calls[:54] == [("make", {}), *episode, *episode, ("make", {})]
    context = {"obs": (25, 2), "action": (25, 2), "reward": (25,), "next_obs": (25, 2), "terminated": (25,)}
    assert ("make", context) in calls
    assert first["few_shot_1", "mine:Watching"]["real_steps"] == 25 and before.keys() < first.keys()
    assert "mine:Watching" in Page(run / "report.html").figures["few_shot"]


def test_the_manuals_agent_gains_from_its_context(run, point_run, tmp_path):
    (block,) = (block for block in read_blocks("docs/extrapolation.md") if block.options.get("file") == "my_agent.py")
    assert len(block.code.splitlines()) <= 20
    (tmp_path / "mine.py").write_text(block.code)
    less = "tasks.test_count=2", "evaluation.sweep_points=0", "evaluation.few_shot=false", "adapt.dyna_updates=0"
    command("evaluate", point_run, "--agent", "mine:make", "--out", "out", *(f"--set={x}" for x in less), *HERE)
    row = rows("out")["iid", "mine:make"]
    assert row["return"] > row["no_context_return"] + 2


@pytest.mark.parametrize(
    ("agent", "cause"),
    [
        ("mine:raising", "mine:raising's act raised ZeroDivisionError: division by zero ("),
        ("mine:wide", "returned an action of shape (1, 2), which must be (2,)"),
        ("mine:nan", "must be finite"),
        ("mine:nothing", "must return something with act(obs), not NoneType"),
        ("mine:lone", "a function of two arguments"),
        ("mine:absent", "no attribute 'absent'"),
        ("mine.py:same", "such as my_module:make"),
    ],
)
def test_a_faulty_agent_is_named_and_changes_no_result(run, agent, cause):
    before = outcome(run)
    assert cause in refusal("evaluate", run, "--agent", agent, *HERE)
    assert outcome(run) == before


def test_an_agent_that_fails_in_one_task_keeps_the_others(run):
    message = refusal("evaluate", run, "--agent", "mine:picky", *HERE)
    assert "1 of the tasks failed" in message and "task_ood, task 0: mine:picky raised KeyError: 'no luck'" in message
    row = rows(run)["task_ood", "mine:picky"]
    assert row["task_returns"] == [None, row["return"]] and row["oracle_return"] == row["task_oracle_returns"][1]
    assert None not in rows(run)["iid", "mine:picky"]["task_returns"]


@pytest.mark.draws
def test_a_new_range_needs_no_oracle_and_survives_a_task_that_cannot_run(run, monkeypatch, capsys):
    def make(self, task, sound=PointGoal.make):
        assert task["goal_y"] < 3, "beyond the wall"
        return sound(self, task)

    monkeypatch.setattr(PointGoal, "make", make)
    monkeypatch.setattr("metamodel.collect.collector.train_stage", None)
    words = ("evaluate", run, "--planner", results(run)["default_planner"], "--set", "tasks.ood.goal_y=[2, 4]", *HERE)
    assert "--set needs --out" in refusal(*words)
    assert "beyond the wall" in refusal(*words, "--out", "out")

    goals, table = results("out")["tasks"]["task_ood"]["parameters"], rows("out")
    assert np.min(goals["goal_y"]) >= 2 and np.max(goals["goal_x"]) <= 0.5
    row = table["task_ood", words[3]]
    assert [earned is None for earned in row["task_returns"]] == [y > 3 for (y,) in goals["goal_y"]]
    assert row["oracle_return"] is row["normalised_score"] is None and np.isfinite(row["context_gain"])
    assert table["iid", words[3]] == rows(run)["iid", words[3]]
    printed = " ".join(capsys.readouterr().out.split())
    assert "No oracle was trained for the tasks of task_ood" in printed and "did not solve" not in printed

    assert "tasks.train cannot change" in refusal(*words, "--set", "tasks.train.goal_x=[0, 0.1]", "--out", "other")
    assert "overlaps the training" in refusal("evaluate", run, "--set", "tasks.ood.goal_x=[0, 2]", "--out", "other")


def test_a_pretrained_model_is_evaluated_by_its_name(run):
    less = "tasks.test_count=2", "evaluation.few_shot=false", "evaluation.controls=false", "evaluation.sweep_points=0"
    words = (f"--set={each}" for each in (*less, "adapt.dyna_updates=0", "adapt.correct=false"))
    command("evaluate", "pendulum", "--planner", "policy", "--out", "out", *words, *HERE)
    assert rows("out")["iid", "policy"]["normalised_score"] > 0.8


def test_episodes_beats_set_as_other_flags_do(run):
    words = "--episodes", 1, "--set", "evaluation.episodes=3", "--set", "evaluation.curve_tasks=1"
    command("evaluate", run, *words, "--set", "evaluation.sweep_points=0", "--out", "out", *HERE)
    curve = [row for (condition, _), row in rows("out").items() if condition.startswith("few_shot")]
    assert [len(row["task_returns"]) for row in curve] == [1, 1]


def test_runs_are_compared_task_by_task(point_run, tmp_path):
    """The other run lists its tasks backwards, and earns 1 or 2 more in each."""
    other, out = shutil.copytree(point_run, tmp_path / "<b>other"), tmp_path / "out"
    changed = read_json(other / "results.json")
    for fields in changed["tasks"].values():
        fields["parameters"] = {name: values[::-1] for name, values in fields["parameters"].items()}
    for row in changed["rows"]:
        row["task_returns"] = [earned + 1 + place % 2 for place, earned in enumerate(row["task_returns"][::-1])]
    write_json(other / "results.json", changed)
    command("report", point_run, other, "--out", out)

    table = list(csv.DictReader((out / "tables" / "comparison.csv").read_text().splitlines()))
    assert [row["condition"] for row in table] == ["iid", "behavior_ood", "task_ood", "few_shot_0"]
    for row in table:
        assert [row[key] for key in ("verdict", "difference", "low", "high", "wins")] == [
            "better",
            "1.5",
            "1.1",
            "1.9",
            "10",
        ]
    page = Page(out / "report.html")
    assert page.figures.keys() == {"paired", "sweep"} and "<b>other" in page.text

    assert "already holds something else" in refusal("report", point_run, other, "--out", other)
    assert "not a finished run" in refusal("report", point_run, tmp_path / "absent", "--out", out)
    for fields in changed["tasks"].values():
        fields["parameters"]["goal_x"] = (np.array(fields["parameters"]["goal_x"]) + 0.01).tolist()
    write_json(other / "results.json", changed)
    assert "share no test task" in refusal("report", point_run, other, "--out", out)
    write_json(other / "results.json", changed | {"env": "pendulum"})
    assert "different families" in refusal("report", point_run, other, "--out", out)
