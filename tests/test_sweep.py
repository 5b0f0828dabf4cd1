"""`metamodel sweep`: where it goes, what it measures, what it says, and what it keeps."""

import csv
import shutil

import gymnasium as gym
import numpy as np
import pytest
from pages import Page
from small_runs import command, refusal, small_run

from metamodel.envs import Family, Parameter, Split
from metamodel.envs.family import FamilyError
from metamodel.envs.point import PointEnv, PointGoal
from metamodel.envs.registry import FAMILIES, find_family
from metamodel.envs.sweeps import sweep_line
from metamodel.envs.tasks import named_task
from metamodel.eval import sweep
from metamodel.report.sweep_tables import summary, verdicts

BRIEF = ("--points", 3, "--repeats", 2, "--workers", 0)


@pytest.fixture
def run(shared_folder, tmp_path):
    return small_run(shared_folder, tmp_path / "run")


@pytest.fixture
def undrawn(monkeypatch):
    monkeypatch.setattr("metamodel.report.page.sweep_figures", lambda _: {})


def table(folder):
    return list(csv.DictReader((folder / "sweep.csv").read_text().splitlines()))


def line(env, name, ends=None):
    family = find_family(env)
    return sweep_line(family, family.splits["ood"], name, 11, ends)


def test_a_task_by_name_is_nominal_in_all_else():
    plain, heavy, uneven = (
        gym.make("metamodel/hopper_param-v0", task=task).unwrapped.model
        for task in ({}, {"mass": 5}, {"damping": [1, 1, 1, 2, 3, 4]})
    )
    np.testing.assert_array_equal(plain.body_mass, gym.make("Hopper-v5").unwrapped.model.body_mass)
    np.testing.assert_allclose(heavy.body_mass, 5 * plain.body_mass)
    np.testing.assert_array_equal(heavy.geom_friction, plain.geom_friction)
    np.testing.assert_allclose(uneven.dof_damping, plain.dof_damping * [1, 1, 1, 2, 3, 4])
    assert gym.make("metamodel/cheetah_crippled-v0", task={"joint": 4}).unwrapped.motors.tolist() == [1, 1, 1, 1, 0, 1]


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ({"weight": 2}, "unknown task parameter 'weight'; this family has mass, inertia"),
        ({"mass": [1, 2]}, r"mass takes one number or 5, not \[1, 2\]"),
        ({"mass": "heavy"}, "mass takes one number"),
        ({"mass": 0}, "must be above 0"),
        ({"mass": np.nan}, "not a finite"),
    ],
)
def test_an_impossible_task_is_named(task, cause):
    with pytest.raises(FamilyError, match=cause):
        gym.make("metamodel/hopper_param-v0", task=task)


@pytest.mark.parametrize("env", FAMILIES)
def test_every_familys_sweep_is_of_possible_tasks_and_covers_its_test_ranges(env):
    family = find_family(env)
    split = family.splits["ood"]
    for name in family.parameters:
        found = line(env, name)
        tested = [end for boxes in split.test_ranges.values() for box in boxes for end in np.ravel(box.get(name, []))]
        assert found.baseline in found.values and found.in_range(found.baseline)
        assert all(found.values[0] <= end <= found.values[-1] for end in [*tested, *np.ravel(split.train[name])])
        for value in found.values:
            named_task(family, split, {name: value})


def test_a_sweep_suits_its_parameter():
    mass = line("hopper_param", "mass")
    np.testing.assert_allclose(mass.values, 1.5 ** np.linspace(-7.5, 7.5, 11))
    assert [*map(mass.in_range, mass.values)] == [False] * 3 + [True] * 5 + [False] * 3
    assert line("cheetah_crippled", "joint").values == [-1, 0, 1, 2, 3, 4, 5]
    assert line("cheetah_crippled", "joint", (0.5, 3.5)).values == [1, 2, 3]
    assert line("cheetah_dir", "direction").values == [-1, 1]

    family = type("Cart", (Family,), {"parameters": {"mass": Parameter()}})()
    gapped = sweep_line(family, Split({"mass": [(0.5, 1), (4, 6)]}), "mass", 11)
    assert gapped.values[0] > 0 and gapped.baseline == 4 and not gapped.in_range(2)


def test_a_sweep_shows_what_context_and_learning_are_worth(point_run, tmp_path, capsys):
    command("sweep", point_run, "--vary", "goal_x=-1:3", "--out", tmp_path, *BRIEF)
    near, edge, far = rows = table(tmp_path)

    assert [(row["parameter"], float(row["value"]), row["in_range"]) for row in rows] == [
        ("goal_x", -1, "True"),
        ("goal_x", 1, "False"),
        ("goal_x", 3, "False"),
    ]
    assert float(near["return_low"]) < float(near["return"]) < float(near["return_high"])
    assert float(near["return"]) > 20 > 10 > float(near["no_context_return"])
    assert float(near["novelty"]) < float(edge["novelty"]) < float(far["novelty"]) > 1
    assert float(far["error"]) > float(near["error"])
    assert near["falls"] == near["learned_return"] == ""
    page, said = Page(tmp_path / "report.html"), "goal_x: the return holds from -1 to 1; at 3 the"
    assert said in page.text and said in capsys.readouterr().out
    assert (
        "training range" in page.figures["sweep"] and (tmp_path / "figures" / "sweep.pdf").read_bytes()[:4] == b"%PDF"
    )


def test_the_pretrained_hopper_falls_at_once_on_a_sticky_floor(tmp_path, undrawn):
    command("sweep", "hopper_param", "--vary", "friction=20:20", "--out", tmp_path, *BRIEF)
    (row,) = table(tmp_path)
    assert float(row["falls"]) == 1 and float(row["fall_step"]) < 100 and float(row["fallen"]) > 0.5


def test_a_stop_or_a_failed_task_loses_no_other(run, tmp_path, monkeypatch, undrawn):
    words, make, made = ("sweep", run, "--vary", "goal_x=1:3", "--episodes", 1, *BRIEF, "--out"), PointGoal.make, []
    command(*words, tmp_path / "whole")
    assert all(row["learned_return"] != row["return"] != "" for row in table(tmp_path / "whole"))

    def failing(error):
        def fragile(self, task):
            made.append(task["goal_x"].item())
            if task["goal_x"] == 2:
                raise error
            return make(self, task)

        made.clear()
        monkeypatch.setattr(PointGoal, "make", fragile)

    failing(KeyboardInterrupt())
    with pytest.raises(SystemExit, match="130"):
        command(*words, out := tmp_path / "broken")
    failing(ValueError("too far"))
    message = refusal(*words, out)
    assert "1 of the tasks failed" in message and "(goal_x 2, goal_y 0) raised ValueError in make: too far" in message
    assert [bool(row["return"]) for row in table(out)] == [True, False, True] and 1 not in made
    assert "too far" in table(out)[1]["failure"] and "could not be run at 2" in Page(out / "report.html").text

    monkeypatch.setattr(PointGoal, "make", lambda self, task: made.append(task["goal_x"]) or make(self, task))
    made.clear()
    command(*words, out)
    assert table(out) == table(tmp_path / "whole") and 3 not in made and not (out / "unfinished").exists()
    monkeypatch.setattr(sweep, "measure", None)
    command(*words, out)


def test_a_simulation_that_blows_up_is_a_failed_task(run, tmp_path, monkeypatch, undrawn):
    monkeypatch.setattr(PointEnv, "step", lambda self, action: (np.zeros(2), np.nan, False, False, {}))
    assert "NaN" in refusal("sweep", run, "--out", tmp_path / "out", *BRIEF)
    assert "there is no verdict" in Page(tmp_path / "out" / "report.html").text


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--vary", "weight=1:2"], "unknown task parameter 'weight'; this family has mass, length"),
        (["--vary", "mass=2:1"], "mass: [2, 1] is not a finite interval from low to high"),
        (["--vary", "mass=0:1"], "mass is a factor and must be above 0"),
        (["--vary", "mass=1:inf"], "not a finite interval"),
        (["--vary", "mass=1-2"], "NAME=LOW:HIGH"),
        (["--vary", "mass", "--vary", "mass=1:2"], "mass twice"),
        (["--repeats", 1], "--repeats must be from 2"),
        (["--episodes", -1], "--episodes must be from 0"),
    ],
)
def test_a_bad_request_is_refused_and_leaves_nothing(tmp_path, monkeypatch, words, cause):
    monkeypatch.chdir(tmp_path)
    assert cause in refusal("sweep", "pendulum", *words)
    assert not [*tmp_path.iterdir()]


def test_a_sweep_overwrites_nothing(run, point_run, tmp_path, undrawn):
    command("sweep", run, "--vary", "goal_y", *BRIEF)
    assert "points is 3 there and 11 here" in refusal("sweep", run, "--vary", "goal_y")
    assert "another model" in refusal("sweep", point_run, "--vary", "goal_y", *BRIEF, "--out", run / "sweep")
    assert "already holds something else" in refusal("sweep", run, "--out", run)
    assert "no config.toml" in refusal("evaluate", run, "--out", run / "sweep", "--workers", 0)
    assert "one of the models cheetah_crippled" in refusal("sweep", "hopper")

    copy = shutil.copytree(run / "sweep", tmp_path / "copy", ignore=shutil.ignore_patterns("*.html", "*.csv"))
    command("report", copy)
    assert table(copy) == table(run / "sweep")


def point(value, earned, error=0.01, learned=0):
    measures = {"return": earned, "random_return": 0, "error": error, "learned_return": learned}
    return {"value": value, "in_range": abs(value) <= 2} | {name: [x, x] for name, x in measures.items()}


@pytest.mark.parametrize(("shift", "scale"), [(0, 1), (-1e4, 0.01)])
def test_the_sentence_says_what_gives_way_first_in_any_units(shift, scale):
    points = [point(-3, 10, 0.5, 90), point(-2, 76), point(0, 100), point(1, 90, 0.5), point(2, 74, 0.02), point(3, 95)]
    for each in points:
        each |= {name: [shift + scale * x for x in each[name]] for name in each if name.endswith("return")}
    found = {"baseline": points[2] | {"task": {"a": 0}}, "parameters": {"a": {"points": points}}}
    assert verdicts(found)["a"] == (
        "a: the return holds from -2 to 1; at -3 the model gives way first (model error 0.5, against 0.01); "
        "at 2, inside the training range, the policy gives way first (model error 0.02, against 0.01). "
        "It holds again at 3. Learning restores it at -3."
    )


def test_intervals_and_falls_are_over_episodes():
    row = summary({"return": [1, 2, 3], "fall_step": [None, 10, 30]})
    assert (row["return_low"], row["return_high"]) == pytest.approx((2 - 4.303 / 3**0.5, 2 + 4.303 / 3**0.5), abs=1e-3)
    assert (row["falls"], row["fall_step"]) == (2 / 3, 20)
