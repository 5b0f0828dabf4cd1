"""Filming. The tests that draw with MuJoCo check the pictures where OpenGL works, and the message where it does not."""

import json
import os
import sys
from ctypes.util import find_library
from dataclasses import replace
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image, ImageSequence

from metamodel import MetamodelError, cli
from metamodel.envs.point import PointEnv, PointGoal
from metamodel.envs.registry import make_env
from metamodel.report import gl, video
from metamodel.report.camera import Camera
from metamodel.run.folder import stored_config


class DrawnPoint(PointEnv):
    """A white square on blue, which needs no OpenGL."""

    def __init__(self, goal):
        super().__init__(goal)
        self.earned = 0.0

    def step(self, action):
        outcome = super().step(action)
        self.earned += outcome[1]
        return outcome

    def render(self):
        picture = np.full((64, 200, 3), (0, 0, 90), np.uint8)
        x, y = np.clip(self.position * 15 + 30, 0, 60).astype(int)
        picture[y : y + 4, x : x + 4] = 255
        return picture


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def drawn(monkeypatch):
    """Lists the environments in which `point_goal` was filmed."""
    envs = []

    def make_rendering(self, task):
        envs.append(DrawnPoint(np.concatenate([task["goal_x"], task["goal_y"]])))
        return envs[-1]

    monkeypatch.delenv("MUJOCO_GL", raising=False)
    monkeypatch.setattr(PointGoal, "make_rendering", make_rendering)
    return envs


@pytest.fixture
def no_long_work(monkeypatch):
    monkeypatch.setattr(video, "complete", lambda *_: pytest.fail("the long work began"))


@pytest.fixture(scope="module")
def has_gl():
    works = any(map(gl.draws, gl.candidates()))
    assert works or gl.users_backend() or not find_library("OSMesa"), "OSMesa is installed and was not found"
    return works


def read_gif(path):
    with Image.open(path) as gif:
        frames = [(np.array(frame.convert("RGB")), frame.info["duration"]) for frame in ImageSequence.Iterator(gif)]
    return zip(*frames, strict=True)


def test_the_films_are_episodes_of_the_evaluation(point_run, drawn, tmp_path, capsys):
    cli.main(["evaluate", str(point_run), "--video", "--planner", "policy", "--out", str(tmp_path / "films")])

    results, printed = json.loads((point_run / "results.json").read_text()), capsys.readouterr().out
    for condition, env in zip(("iid", "task_ood"), drawn[-2:], strict=True):
        path = tmp_path / "films" / f"{condition}-policy.gif"
        frames, _ = read_gif(path)
        assert str(path) in printed
        assert len(frames) == 1 + PointGoal.episode_steps
        assert (frames[0][-64:] != frames[-1][-64:]).any()

        goals = np.hstack(list(results["tasks"][condition]["parameters"].values()))
        (task,) = np.flatnonzero(np.abs(goals - env.goal).max(1) < 1e-4)
        assert f"{path} (goal_x {env.goal[0]:.3g}, goal_y {env.goal[1]:.3g})" in printed
        (row,) = [row for row in results["rows"] if (row["condition"], row["planner"]) == (condition, "policy")]
        # Out of range the agent learns first, from a seed of its own.
        assert env.earned == pytest.approx(row["task_returns"][task], abs=0.05 if condition == "iid" else 0.5)


def test_with_no_ood_tasks_one_film_is_made_of_the_default_planner(
    point_run, point_model, drawn, tmp_path, monkeypatch
):
    config = stored_config(point_run)
    dataset = video.dataset_to_test(point_model, config)
    dataset.test_sets.remove("ood")
    monkeypatch.setattr(video, "dataset_to_test", lambda *_: dataset)

    assert [*video.film(point_run, tmp_path, config, None)] == [tmp_path / f"iid-{point_model.default_planner}.gif"]
    assert len(list(tmp_path.iterdir())) == 1


def test_what_cannot_be_filmed_is_refused_at_once(point_run, no_long_work, tmp_path, monkeypatch):
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    config = stored_config(point_run)
    monkeypatch.delattr(PointGoal, "make_rendering")
    with pytest.raises(SystemExit, match="PointGoal cannot be filmed: it does not define make_rendering"):
        cli.main(["evaluate", str(point_run), "--video", "--out", str(tmp_path / "films")])
    with pytest.raises(MetamodelError, match="no environment to film"):
        video.film(point_run, tmp_path / "films", replace(config, env=""), None)

    monkeypatch.setattr(PointGoal, "make_rendering", PointGoal.make, raising=False)
    monkeypatch.setattr(PointEnv, "render", lambda self: None)
    with pytest.raises(MetamodelError, match=r"cannot be filmed: render\(\) must return \[height, width, 3\]"):
        video.film(point_run, tmp_path / "films", config, None)
    assert not (tmp_path / "films").exists()


@pytest.mark.parametrize(
    ("setting", "tried", "message"),
    [
        ("", ["egl", "osmesa"], "found none.*apt-get install libosmesa6"),
        ("egl", ["egl"], "MUJOCO_GL=egl.*apt-get install libegl1"),
        ("glfw", ["glfw"], "MUJOCO_GL=glfw. Unset it"),
    ],
)
def test_missing_gl_names_the_package_at_once(point_run, no_long_work, tmp_path, monkeypatch, setting, tried, message):
    backends, config = [], replace(stored_config(point_run), env="hopper_param")
    os.environ.update(MUJOCO_GL=setting, DISPLAY="", WAYLAND_DISPLAY="")
    monkeypatch.setattr(gl, "draws", backends.append)
    monkeypatch.setattr(gl, "sys", mock.Mock(wraps=sys, platform="linux"))

    with pytest.raises(MetamodelError, match=message):
        video.film(point_run, tmp_path, config, None)
    assert backends == tried
    assert os.environ["MUJOCO_GL"] == setting


def test_a_backend_that_does_not_exist_does_not_draw():
    assert not gl.draws("crayons")


def test_the_floor_passes_under_a_robot_wherever_it_runs(has_gl):
    camera = Camera(make_env("cheetah_dir", render_mode="rgb_array"), "")  # imports MuJoCo before a backend is chosen
    if not has_gl:
        with pytest.raises(MetamodelError, match="apt-get install" if sys.platform == "linux" else "driver"):
            gl.start_gl()
        return

    def floor_at(x):
        camera.unwrapped.data.qpos[0] = x
        return camera.render()[-25:].mean(-1)

    gl.start_gl()
    with camera:
        camera.reset(seed=0)
        for x in (0, -70, 70):  # the asset's own floor ends at 40 m
            here = floor_at(x)
            assert here.std() > 30
            assert np.abs(floor_at(x + 0.3) - here).mean() > 15


@pytest.mark.parametrize("name", ["hopper_param", "ant_dir"])
def test_dressing_the_scene_leaves_the_physics_alone(name):
    def trajectory(env):
        rng = np.random.default_rng(0)
        env.reset(seed=0)
        return [env.step(rng.uniform(-1, 1, env.action_space.shape))[0] for _ in range(50)]

    dressed = Camera(make_env(name, render_mode="rgb_array"), "").env
    np.testing.assert_array_equal(trajectory(dressed), trajectory(make_env(name)))


@pytest.mark.parametrize("step_rate", [10, 20, 62, 125])
def test_a_film_plays_in_real_time_and_ends_on_the_last_step(tmp_path, step_rate):
    env, steps = DrawnPoint(np.zeros(2)), 61
    env.metadata = {"render_fps": step_rate}
    camera = Camera(gym.Wrapper(env), "a caption")
    camera.reset(seed=0)
    for step in range(1, steps + 1):
        camera.step(np.full(2, float(step == steps)))
    camera.save(tmp_path / "film.gif")

    frames, durations = read_gif(tmp_path / "film.gif")
    assert min(durations) >= 30
    assert sum(durations[:-1]) == pytest.approx(1000 * steps / step_rate, rel=0.1)
    np.testing.assert_array_equal(frames[-1][-64:], env.render())
    assert frames[-1][:-64].any()
