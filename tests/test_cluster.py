"""Jobs on a real two-node Ray cluster, on loopback."""

import os
import signal
import socket

import numpy as np
import pytest
import worker_jobs as jobs
from small_runs import POINT, command, outcome, small_run

from metamodel.errors import MetamodelError
from metamodel.train import learning
from metamodel.workers import Workers, open_workers
from metamodel.workers.launcher import loopback_cluster


def run_held_jobs(workers, folder, disturb):
    """Four jobs, with `disturb(worker pids)` called while each of the two nodes is in the middle of one."""
    folder.mkdir()
    log, gate = folder / "log", folder / "gate"
    base = workers.share(np.arange(50_000.0))
    for seed in range(4):
        workers.submit(f"task {seed}", jobs.held_noise, base, seed, log, gate)
    jobs.wait_until(lambda: len(jobs.attempts(log)) == 2)
    disturb(jobs.attempts(log))
    gate.touch()
    return dict(workers.results()), len(jobs.attempts(log))


def test_cluster_survives_failures_and_outlives_its_drivers(tmp_path, monkeypatch):
    """One test, because the cluster takes seconds to start and ends a node short."""
    expected = {f"task {seed}": np.arange(50_000.0) + jobs.noise(seed) for seed in range(4)}
    with loopback_cluster() as cluster:
        # Made after the nodes started, so they can get it only from the driver.
        (tmp_path / "shipped_module.py").write_text("from its_helper import where\n")
        (tmp_path / "its_helper.py").write_text("def where():\n    return __file__\n")
        monkeypatch.syspath_prepend(tmp_path)
        import shipped_module

        with open_workers(0, cluster.address, modules=["shipped_module"]) as workers:
            workers.submit("where", shipped_module.where)
            assert not dict(workers.results())["where"].startswith(str(tmp_path))

            workers.submit("task 3", jobs.fail, tmp_path / "failures")
            with pytest.raises(MetamodelError, match=r"^job 'task 3' failed: SimulatorError: knee bent to 7$"):
                list(workers.results())
            assert len(jobs.attempts(tmp_path / "failures")) == 1

            np.testing.assert_equal(run_held_jobs(workers, tmp_path / "calm", lambda pids: None), (expected, 4))

        # The first driver has left. Both nodes must still be there for these jobs to be held at once.
        with open_workers(0, cluster.address) as workers:
            killed = run_held_jobs(workers, tmp_path / "kill", lambda pids: os.kill(pids[0], signal.SIGKILL))
            np.testing.assert_equal(killed, (expected, 5))

            results, _ = run_held_jobs(workers, tmp_path / "loss", lambda pids: cluster.remove_second_node())
            np.testing.assert_equal(results, expected)
            assert len(jobs.attempts(tmp_path / "loss" / "log")) >= 5


def test_a_whole_run_on_a_cluster_whose_learner_crashes_equals_one_in_process(shared_folder, tmp_path, monkeypatch):
    expected = outcome(small_run(shared_folder, tmp_path / "in process"))
    monkeypatch.setenv("METAMODEL_CACHE", str(tmp_path / "empty cache"))
    monkeypatch.setattr(learning, "SHIFT_SECONDS", 0)
    monkeypatch.setattr(learning, "learn_model", lambda *_: pytest.fail("the driver did the learning"))
    submit, names = Workers.submit, []

    def submit_and_disturb(workers, name, function, *arguments):
        names.append(name)
        if name == "learning" and names.count(name) == 2:
            function, arguments = jobs.crash_once, (tmp_path / "crashed", function, *arguments)
        submit(workers, name, function, *arguments)

    monkeypatch.setattr(Workers, "submit", submit_and_disturb)
    with loopback_cluster() as cluster:
        command("train", *POINT, "--ray-address", cluster.address, "--out", tmp_path / "run")
    assert (tmp_path / "crashed").exists() and names.count("learning") > 3
    assert outcome(tmp_path / "run") == expected


def test_dead_address_fails_on_opening():
    with socket.socket() as reserved:  # bound but not listening, so the port is nobody else's
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(MetamodelError, match=f"no Ray cluster answers at {address}"), open_workers(0, address):
            pass


@pytest.mark.parametrize("address", ["local", "auto", "", "127.0.0.1", "127.0.0.1:99999", "ray://127.0.0.1:1"])
def test_only_host_and_port_is_an_address(address):
    with pytest.raises(MetamodelError, match="HOST:PORT"), open_workers(0, address):
        pass
