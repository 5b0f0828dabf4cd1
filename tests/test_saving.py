"""Saving replaces only what it should, keeps what the old file had, and leaves nothing behind."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import metamodel
from metamodel import MetamodelError
from metamodel.storage import read_tensors, write_tensors

TENSORS = {"a": torch.arange(4.0).view(2, 2), "b": torch.ones(2, dtype=torch.int32)}


@pytest.fixture(scope="module")
def model():
    return metamodel.load("pendulum")


def test_a_models_memory_comes_back_exactly_and_holds_each_observation_once(model, tmp_path):
    data = model.memory.data
    next_obs = data.next_obs.clone()
    next_obs[7] += 1  # within an episode, as when a glitch is left out
    replace(model, memory=replace(model.memory, data=data._replace(next_obs=next_obs))).save(tmp_path / "model")
    assert torch.equal(metamodel.load(tmp_path / "model").memory.data.next_obs, next_obs)
    assert len(read_tensors(tmp_path / "model", "a model")[0]["memory.next_obs"]) == len(model.memory.episodes[0]) + 1


def test_an_agent_replaces_nothing_but_an_agent(model, tmp_path):
    model.save(tmp_path / "model.safetensors")
    (tmp_path / "config.toml").write_text("seed = 1")
    (tmp_path / "latest.safetensors").symlink_to("config.toml")
    before, agent = {path: path.read_bytes() for path in tmp_path.iterdir()}, model.agent()
    for path in before:
        with pytest.raises(MetamodelError, match="will not be replaced by an agent"):
            agent.save(path)
    with pytest.raises(MetamodelError, match="not a file"):
        agent.save(tmp_path)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}
    (tmp_path / "agent").touch()
    agent.save(tmp_path / "agent"), agent.save(tmp_path / "agent")
    metamodel.load_agent(tmp_path / "agent")


@pytest.mark.parametrize("has_unnamed_files", [True, False])
def test_permissions_and_links_are_kept(tmp_path, monkeypatch, has_unnamed_files):
    if not has_unnamed_files:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    target, link, usual = tmp_path / "target", tmp_path / "link", tmp_path / "usual"
    usual.touch()
    write_tensors(target, "a test", TENSORS)
    assert target.stat().st_mode == usual.stat().st_mode
    target.chmod(0o640), link.symlink_to("target")
    write_tensors(link, "a test", TENSORS, {"new": True})
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o640
    assert read_tensors(target, "a test")[1] == {"new": True} and len([*tmp_path.iterdir()]) == 3


@pytest.mark.skipif(not hasattr(os, "O_TMPFILE"), reason="elsewhere, the next save removes what a kill leaves")
def test_a_kill_leaves_the_old_file_and_no_other(tmp_path):
    (path := tmp_path / "file").write_text("old")
    script = (
        "import os, pathlib, sys; from metamodel import storage; os.fsync = lambda _: os._exit(9); "
        "storage.write_text(pathlib.Path(sys.argv[1]), 'new')"
    )
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == 9
    assert [*tmp_path.iterdir()] == [path] and path.read_text() == "old"


def test_a_saved_file_holds_no_folder_of_the_users(model, tmp_path):
    model = replace(model, config=replace(model.config, data="/home/private/logs.csv", start="C:\\private\\run"))
    model.save(tmp_path / "model"), model.agent().save(tmp_path / "agent")
    assert not any(b"private" in path.read_bytes() for path in tmp_path.iterdir())
    assert metamodel.load(tmp_path / "model").config.data == "logs.csv"


def test_a_flipped_bit_in_any_byte_is_refused_or_changes_nothing(tmp_path):
    write_tensors(path := tmp_path / "file", "a test", TENSORS, facts := {"limit": [None, 60.0]})
    whole = path.read_bytes()
    for place in range(len(whole)):
        content = bytearray(whole)
        content[place] ^= 1
        path.write_bytes(content)
        try:
            tensors, read = read_tensors(path, "a test")
        except MetamodelError:
            continue
        assert read == facts
        torch.testing.assert_close(tensors, TENSORS, rtol=0, atol=0)
