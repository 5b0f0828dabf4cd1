"""The families of docs/your-environment.md, and the ones that must be refused."""

import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from doc_blocks import read_blocks
from small_runs import SIZE, SMALL, command, outcome, refusal, results
from test_workers import alive, descendants

import metamodel
from metamodel.collect.benchmark import Benchmark
from metamodel.config_files import build_config, read_table
from metamodel.envs import Parameter, Split, Symmetry
from metamodel.envs.point import PointGoal

BLOCKS = read_blocks("docs/your-environment.md")
SHRINK = ["--set=collect.steps_per_update=50", "--set=evaluation.planners=['policy']", "--set=model.probe_updates=4"]


@pytest.fixture(autouse=True)
def page_files(tmp_path, monkeypatch):
    """Each test works in a folder with the page's files."""
    for block in BLOCKS:
        if "file" in block.options:
            (tmp_path / block.options["file"]).write_text(block.code)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_module", None)


def page_command(word):
    (line,) = (block.code for block in BLOCKS if "run" in block.options and word in block.code)
    return shlex.split(line)[1:]


def drawn(file):
    benchmark = Benchmark.of(build_config(read_table(Path(file))))
    return benchmark.family, {name: benchmark.family.unpack(tasks) for name, tasks in benchmark.tasks.items()}


def test_a_users_family_gives_the_same_run_on_ray_and_in_process(tmp_path):
    words = [*page_command("my_module"), "--config", SMALL, "--set=adapt.correct=true"]
    assert words[words.index("--workers") + 1] == "2"
    script, seen = Path(sys.executable).with_name("metamodel"), set()
    with subprocess.Popen([script, *words], env=os.environ | {"METAMODEL_CACHE": "own cache"}) as driver:
        while driver.poll() is None:
            seen |= set(descendants(driver.pid))
            time.sleep(0.5)
    assert driver.returncode == 0
    assert len(seen) > 3 and alive(seen) == []
    log = Path("runs/cart/log.txt").read_text()
    assert "oracles" not in log[: log.index("policy: done")]  # learning did not wait for them

    command(*words, "--workers", 0, "--out", "here")
    assert "reusing" not in Path("here/log.txt").read_text()
    assert outcome("runs/cart") == outcome("here")
    assert Path("runs/cart/sweep.csv").read_text() == Path("here/sweep.csv").read_text()

    model = metamodel.load("here")
    assert model.world.domain.learns_termination and model.memory.data.action.abs().max() > 5

    with Path("my_module.py").open("a") as file:
        file.write("MyFamily.episode_steps = 30\n")
    del sys.modules["my_module"]
    assert "the module of my_module:MyFamily has changed" in refusal(*words, "--workers", 0)


def test_a_mujoco_environment_from_toml_alone():
    family, tasks = drawn("reacher.toml")
    task = {name: values[0] for name, values in tasks["ood"].items()}
    plain, scaled = gym.make("Reacher-v5").unwrapped.model, family.make(task).unwrapped.model
    np.testing.assert_allclose(scaled.dof_damping, plain.dof_damping * task["dof_damping"])
    np.testing.assert_allclose(scaled.actuator_gear.ravel(), plain.actuator_gear.ravel() * task["actuator_gear"])
    assert ((task["dof_damping"] <= 0.4) | (task["dof_damping"] >= 2.5)).all()

    sizes = {"collect.steps": 2000, "model.updates": 12, "policy.updates": 12, "imagination.updates": 2}
    sizes |= {"model.history": 0, "adapt.dyna_updates": 0, "tasks.test_count": 2}
    command(*page_command("reacher.toml"), *SHRINK, *(f"--set={name}={size}" for name, size in sizes.items()))
    (row,) = (row for row in results("runs/reacher")["rows"] if row["condition"] == "task_ood")
    assert (row["env"], row["real_steps"]) == ("gym/Reacher-v5", 50) and np.isfinite(row["return"])


def test_the_er_trl_split():
    tasks = drawn("er_trl.toml")[1]
    train, ood = tasks["train"]["speed"], tasks["ood"]["speed"]
    assert 1.1 <= train.min() < 1.3 and 2.8 < train.max() <= 3
    assert ((ood >= 0.1) & (ood <= 1)).sum() == ((ood >= 3.1) & (ood <= 4)).sum() == 10


def test_the_cadm_split():
    tasks = drawn("cadm.toml")[1]
    for name in ("mass", "damping"):
        train, ood = tasks["train"][name], tasks["ood"][name]
        light, heavy = (ood >= 0.2) & (ood <= 0.5), (ood >= 1.5) & (ood <= 1.8)
        assert (abs(train - 1) <= 0.25).all() and (light | heavy).all() and light.any() and heavy.any()
        assert (ood == ood[:, :1]).all()
    assert all((some[name] == 1).all() for some in tasks.values() for name in ("inertia", "friction"))


def env_with(**attributes):
    def make(self, task):
        env = PointGoal().make(task)
        vars(env).update(attributes)
        return env

    return {"make": make}


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        (env_with(observation_space=gym.spaces.Box(0, 255, (8, 8, 3), np.uint8)), "images are not"),
        (env_with(observation_space=gym.spaces.Dict(x=gym.spaces.Box(0, 1, (8, 8, 3)))), "images are not"),
        (env_with(action_space=gym.spaces.Discrete(4)), "discrete actions are not supported"),
        (env_with(action_space=gym.spaces.Box(0, 3, (2,), np.int64)), "discrete actions are not supported"),
        (env_with(action_space=gym.spaces.Box(-np.inf, np.inf, (2,))), "finite bounds"),
        (env_with(step=lambda action: 1 / 0), "raised ZeroDivisionError"),
        (env_with(step=lambda action: (np.zeros(2), np.nan, False, False, {})), "returned a NaN"),
        ({"make": lambda self, task: None}, "must return a gymnasium.Env"),
        ({"splits": {}}, "must set splits"),
        ({"splits": {"ood": Split({"goal_x": (0, 1), "goal_y": (0, 1)})}}, "a list of one or more [low, high]"),
        ({"parameters": {"goal_x": Parameter(), "mass": Parameter()}}, "no training range for mass"),
        ({"alive_between": {2: (0, 1)}}, "names column 2, but observations have 2"),
        ({"symmetries": lambda self: [Symmetry(np.eye(3), np.eye(2))]}, "of shapes (2, 2) and (2, 2)"),
    ],
)
def test_a_faulty_family_is_named(monkeypatch, members, cause):
    faulty = type("Faulty", (PointGoal,), {"__module__": __name__, **members})
    monkeypatch.setitem(globals(), "Faulty", faulty)
    assert cause in refusal("train", "--env", f"{__name__}:Faulty", *SIZE)


@pytest.mark.parametrize(
    ("env", "varied", "cause"),
    [
        ("absent_module:MyFamily", "", "No module named 'absent_module'"),
        ("my_module:Absent", "", "no attribute 'Absent'"),
        ("my_module:Cart", "", "not a subclass"),
        ("my_module.py:MyFamily", "", "such as my_module:MyFamily"),
        ("gym/Absent-v0", "body_mass", "cannot make Absent-v0"),
        ("gym/CartPole-v1", "body_mass", "discrete actions are not supported"),
        ("gym/Pendulum-v1", "body_mass", "not a MuJoCo environment"),
        ("gym/Reacher-v5", "", "name what varies"),
        ("gym/Reacher-v5", "mass", "try body_mass"),
    ],
)
def test_a_wrong_name_is_explained(env, varied, cause):
    assert cause in refusal("train", "--env", env, *SIZE, *([f"--set=tasks.train.{varied}=[1,2]"] if varied else []))
    assert not Path("runs").exists()
