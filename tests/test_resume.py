"""Nothing is lost: stopped runs go on, and folders, the cache and files guard their contents."""

import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import stopped_runs
import torch
from safetensors.torch import save_file
from small_runs import POINT, SMALL, command, outcome, refusal, small_run

import metamodel
from metamodel.collect import collector
from metamodel.collect.dataset import Dataset
from metamodel.config_files import build_config, read_table
from metamodel.progress import Progress
from metamodel.storage import read_tensors, sole_writer, write_tensors
from metamodel.train import learning
from metamodel.workers import open_workers


@pytest.fixture
def run(shared_folder, tmp_path):
    return small_run(shared_folder, tmp_path / "finished")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def small_dataset():
    return Dataset(build_config(read_table(SMALL), {"env": "point_goal"}))


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-100] ^= 1
    path.write_bytes(data)


def make_newer(path):
    save_file({"new": torch.zeros(1)}, path, {"metamodel": json.dumps({"format_version": 99})})


DAMAGE = [(cut_short, "is damaged"), (flip_a_bit, "checksum"), (make_newer, "format version 99.*upgrade")]


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGKILL", -9)])
def test_a_run_stopped_in_every_stage_ends_the_same(run, tmp_path, monkeypatch, name, status):
    monkeypatch.setenv("METAMODEL_CACHE", str(tmp_path / "empty cache"))
    folder = tmp_path / "stopped"
    words = [str(word) for word in ("train", *POINT, "--out", folder)]
    attempts = subprocess.run([sys.executable, stopped_runs.__file__, name, *words], capture_output=True, text=True)
    assert attempts.stdout.split() == [str(status)] * len(stopped_runs.STOPS), attempts.stderr
    assert "Traceback" not in attempts.stderr
    assert ("run the same command" in attempts.stderr) == (name == "SIGINT")

    command(*words)
    assert outcome(folder) == outcome(run)
    log = (folder / "log.txt").read_text()
    for line in ("policies: resuming at 33%", "oracles: resuming", "model: resuming at 25%", "policy: resuming at 50%"):
        assert line in log
    assert "imagination: resuming at 50%" in log and "evaluation: resuming" in log
    assert not (folder / "unfinished").exists()
    assert [*tmp_path.rglob(".partial-*"), *tmp_path.rglob("unfinished-*")] == []


def test_a_finished_run_is_not_trained_again(run, capsys):
    written = (run / "model.safetensors").stat().st_mtime_ns, (run / "results.json").stat().st_mtime_ns
    command("train", *POINT, "--out", run)
    assert "already finished" in capsys.readouterr().err
    assert ((run / "model.safetensors").stat().st_mtime_ns, (run / "results.json").stat().st_mtime_ns) == written


def test_another_seed_gives_another_model_from_the_same_data(run, tmp_path):
    command("train", *POINT, "--seed", 1, "--out", tmp_path / "other")
    assert "data: reusing" in (tmp_path / "other" / "log.txt").read_text()
    assert outcome(tmp_path / "other")["weights"] != outcome(run)["weights"]


def test_another_config_never_overwrites_a_run(run):
    before = contents(run)
    assert "seed is 0 there and 1 here" in refusal("train", *POINT, "--seed", 1, "--out", run)
    assert "tasks.train.goal_y is None there" in refusal(
        "train", *POINT, "--set", "tasks.train.goal_y=[0,1]", "--out", run
    )
    assert "tasks.test_count is 2 there" in refusal("train", "--env=point_goal", "--preset=smoke", "--out", run)
    assert contents(run) == before
    (run / "config.toml").unlink()
    assert "but no config.toml" in refusal("train", *POINT, "--out", run)


@pytest.mark.parametrize("words", [("train", *POINT, "--out"), ("evaluate", "--workers", 0), ("report",)])
def test_a_folder_has_one_writer(run, words):
    before = contents(run)
    with sole_writer(run):
        assert "another process is writing" in refusal(*words, run)
    assert contents(run) == before


def test_two_runs_on_one_cache_collect_once(run, tmp_path, monkeypatch):
    expected = small_dataset().logs.data
    monkeypatch.setenv("METAMODEL_CACHE", str(tmp_path / "empty cache"))
    stages, train_stage, waiting = [], collector.train_stage, threading.Event()

    class Watched(Progress):
        def say(self, message, on_screen=True):
            if "waiting for another run" in message:
                waiting.set()

    def counted(job, stage, state):
        assert waiting.wait(60), "the other run did not wait"
        stages.append((job.name, stage))
        return train_stage(job, stage, state)

    def collect(dataset):
        with open_workers(0) as workers:
            collector.complete(dataset, workers, Watched(quiet=True))
        return dataset.logs.data

    monkeypatch.setattr(collector, "train_stage", counted)
    with ThreadPoolExecutor(2) as threads:
        for logs in threads.map(collect, [small_dataset(), small_dataset()]):
            torch.testing.assert_close(logs, expected, rtol=0, atol=0)
    assert sorted(stages) == [(name, stage) for name in ("iid", "ood", "train") for stage in range(3)]


@pytest.mark.parametrize(("damage", "cause"), DAMAGE)
def test_a_damaged_or_newer_model_is_named(run, damage, cause):
    damage(run / "model.safetensors")
    with pytest.raises(metamodel.MetamodelError, match=f"model.safetensors .*{cause}") as error:
        metamodel.load(run)
    assert refusal("train", *POINT, "--out", run) == refusal("evaluate", run) == f"error: {error.value}"


def test_a_damaged_checkpoint_says_how_to_go_on(run, tmp_path, monkeypatch):
    def stop(*arguments):
        raise KeyboardInterrupt

    folder = tmp_path / "stopped"
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(learning, "learn_policy", stop)
        command("train", *POINT, "--out", folder)
    assert "its training has not finished" in refusal("evaluate", folder)

    checkpoint = folder / "unfinished" / "model.safetensors"
    flip_a_bit(checkpoint)
    message = refusal("train", *POINT, "--out", folder)
    assert f"{checkpoint} is damaged" in message and "Delete that file" in message
    make_newer(checkpoint)
    assert "upgrade" in refusal("train", *POINT, "--out", folder)
    checkpoint.unlink()
    command("train", *POINT, "--out", folder)
    assert outcome(folder) == outcome(run)


def test_another_mujoco_does_not_reuse_the_cached_data(run, monkeypatch):
    assert small_dataset().missing() == []
    monkeypatch.setattr("metamodel.collect.dataset.version", lambda package: "0.1")
    assert small_dataset().missing() == ["train", "iid", "ood"]


def test_a_damaged_cache_says_how_to_go_on(run, tmp_path, monkeypatch):
    whole = small_dataset()
    monkeypatch.setenv("METAMODEL_CACHE", str(tmp_path / "cache"))
    copy = small_dataset()
    shutil.copytree(whole.folder, copy.folder)
    cut_short(copy.logs_path)
    assert "Delete that file" in refusal("train", *POINT, "--out", tmp_path / "new")
    assert "Delete that file" in refusal("collect", *POINT, "--out", tmp_path / "data")
    copy.logs_path.unlink()
    command("collect", *POINT, "--out", tmp_path / "data")
    torch.testing.assert_close(copy.logs.data, whole.logs.data, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("results.json", '{"format_version": 99}', "upgrade"),
        ("results.json", '{"format_ver', "cannot read"),
        ("results.json", "[]", "not a metamodel file"),
        ("config.toml", "format_version = 99", "upgrade"),
        ("config.toml", "[model", "cannot read"),
        ("config.toml", "format_version = 0", "damaged"),
        ("metrics.jsonl", '{"format_version": 99}', "upgrade"),
    ],
)
def test_damaged_or_newer_text_files_are_named(run, name, text, cause):
    (run / name).write_text(text)
    message = refusal("train", *POINT, "--out", run)
    assert name in message and cause in message
    assert (run / name).read_text() == text


@pytest.mark.parametrize(
    "setting",
    [
        "collect.learner.learning_rate",
        "model.learning_rate",
        "policy.learner.learning_rate",
        "imagination.learning_rate",
    ],
)
def test_a_diverging_loss_names_its_setting(tmp_path, setting):
    message = refusal("train", *POINT, "--set", f"{setting}=1e20", "--out", tmp_path)
    assert "diverged" in message and setting in message
    assert not (tmp_path / "model.safetensors").exists()


def test_tensor_files_keep_their_contents_and_the_usual_permissions(tmp_path):
    tensors = {"flags": torch.tensor([True, False]), "turned": torch.arange(6.0).view(2, 3).T, "one": torch.tensor(7)}
    write_tensors(tmp_path / "file", "a test", tensors, {"fact": [1.5]})
    read, metadata = read_tensors(tmp_path / "file", "a test")
    torch.testing.assert_close(read, tensors, rtol=0, atol=0)
    assert metadata == {"fact": [1.5]}
    (tmp_path / "plain").touch()
    assert (tmp_path / "file").stat().st_mode == (tmp_path / "plain").stat().st_mode
    with pytest.raises(metamodel.MetamodelError, match="holds a test, not a model"):
        metamodel.load(tmp_path / "file")
