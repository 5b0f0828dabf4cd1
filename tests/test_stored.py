"""Runs, datasets and a program as the first release wrote them. Never rewrite them: migrate when reading."""

import importlib.metadata
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from small_runs import command, results
from tiny import play, point_env, with_settings

import metamodel
from metamodel.adapt.inference import Inference
from metamodel.envs import MotorFault
from metamodel.storage import read_json

STORED = Path(__file__).parent / "stored" / "version-1"

pytestmark = pytest.mark.filterwarnings("ignore::metamodel.OutOfDepthWarning")


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.setenv("METAMODEL_CACHE", str(tmp_path / "empty cache"))
    return Path(shutil.copytree(STORED, tmp_path / "stored"))


@pytest.fixture
def uncorrected(monkeypatch):
    """The first release had no correction, so its answers are those of z alone."""
    monkeypatch.setattr(Inference, "_correct", lambda self, estimate, known: estimate)


def test_a_stored_model_learns_a_fault_that_its_release_could_not(stored):
    rng = np.random.default_rng(0)
    context = play(MotorFault(point_env(), {1: -1}), lambda obs: rng.uniform(-1, 1, 2))
    step = metamodel.load(stored / "run").condition(**context).step([0.0, 0.0], [1.0, 1.0])
    assert step.next_obs.tolist() == pytest.approx([0.2, -0.2], abs=0.03)


@pytest.mark.parametrize("run", ["run", "model-free run"])
def test_a_stored_model_gives_its_old_answers(stored, run, uncorrected):
    answers, model = read_json(stored / "answers.json"), metamodel.load(stored / run)
    model, context = with_settings(model, dyna_updates=0), answers["context"]
    task = model.condition(**context)
    assert model.agent(task, "policy").act(context["obs"][0]) == pytest.approx(answers[run]["action"], abs=0.02)
    if run == "run":
        step = task.step(context["obs"][3], context["action"][3])
        assert [*step.next_obs.tolist(), step.reward.item()] == pytest.approx(answers[run]["step"], abs=0.02)


@pytest.mark.draws
@pytest.mark.parametrize("run", ["run", "model-free run"])
def test_a_stored_run_is_reported(stored, run, capsys):
    command("report", stored / run)
    assert f"{results(stored / run)['rows'][0]['return']:.1f}" in capsys.readouterr().out
    assert "data:image/svg" in (stored / run / "report.html").read_text(encoding="utf-8")


def test_a_stored_dataset_is_trained_on_without_collecting(stored, tmp_path):
    command(
        "train",
        "--data",
        stored / "dataset",
        "--config",
        stored / "run" / "config.toml",
        "--workers",
        0,
        "--out",
        tmp_path / "new",
    )
    assert "data: reusing" in (tmp_path / "new" / "log.txt").read_text()
    old, new = (results(folder)["rows"][0] for folder in (stored / "run", tmp_path / "new"))
    assert (new["oracle_return"], new["task_random_returns"]) == (old["oracle_return"], old["task_random_returns"])


@pytest.fixture
def release(tmp_path, monkeypatch):
    """Works in a copy of what commit d6a5ea0 wrote, with its dataset in the cache under that release's name."""
    folder = Path(shutil.copytree(STORED.with_name("d6a5ea0"), tmp_path / "release"))
    cached = tmp_path / "cache" / f"point_goal-5632afb1c9c6-mujoco{importlib.metadata.version('mujoco')}"
    shutil.copytree(folder / "dataset", cached)
    monkeypatch.setenv("METAMODEL_CACHE", str(cached.parent))
    monkeypatch.chdir(folder)
    return cached


def test_a_program_written_against_the_release_gives_its_answers(release, monkeypatch, uncorrected):
    monkeypatch.syspath_prepend(Path.cwd())
    found, expected = importlib.import_module("program").answers(), json.loads(Path("answers.json").read_text())
    del sys.modules["program"]
    for key in ("keys", "row keys"):
        assert {*found.pop(key)} >= {*expected.pop(key)}
    assert found == {key: pytest.approx(values, abs=0.02) for key, values in expected.items()}


@pytest.mark.parametrize(
    ("folder", "stage", "flags"),
    [
        ("stopped in the collector", "behaviour policies: resuming at 33%", []),
        ("stopped in the model", "model: resuming at 50%", []),
        ("stopped in the policy", "policy: resuming at 50%", []),
        (
            "stopped in brac",
            "actor-critic: resuming at 50%",
            ["--method=corro", "--model-free", "--set=policy.regulariser=brac", '--set=evaluation.planners=["policy"]'],
        ),
    ],
)
def test_an_unfinished_run_goes_on_with_the_command_that_began_it(release, folder, stage, flags):
    if "collector" in folder:
        shutil.rmtree(release)
        shutil.copytree("collector checkpoint", release)
    command("train", "--config", "small.toml", *flags, "--workers", 0, "--out", folder)
    assert stage in Path(folder, "log.txt").read_text()
    if not flags:
        new, old = (results(each)["rows"][1] for each in (folder, "finished"))
        assert new["random_return"] == pytest.approx(old["random_return"], abs=1e-3)
        assert new["return"] == pytest.approx(old["return"], abs=3)


def test_a_finished_run_and_a_finished_study_are_left_as_they_are(release, capsys):
    before = Path("finished/model.safetensors").read_bytes(), read_json(Path("study/study.json"))["results"]
    command("train", "--config", "small.toml", "--workers", 0, "--out", "finished")
    assert "already finished" in capsys.readouterr().err
    command("study", "study.toml", "--workers", 0, "--out", "study")
    assert (Path("finished/model.safetensors").read_bytes(), read_json(Path("study/study.json"))["results"]) == before
