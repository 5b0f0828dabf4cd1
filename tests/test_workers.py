"""Jobs in process and on an embedded Ray instance."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
import worker_jobs as jobs

from metamodel.errors import MetamodelError
from metamodel.workers import launcher, open_workers


def python(code, **env):
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def descendants(pid):
    if "ray" not in sys.modules:
        launcher._import_ray(loopback=True)
    import psutil  # Ray's copy, on the path once Ray is imported

    return psutil.Process(pid).children(recursive=True)


def alive(processes):
    import psutil

    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def running(program, driver):
    for process in descendants(driver):
        with suppress(sys.modules["psutil"].Error):
            if any(word.endswith(program) for word in process.cmdline()[:2]):
                return process
    return None


def exercise(workers, log):
    """Check what must hold wherever jobs run, and return results to compare."""
    array = np.arange(50_000.0)
    shared = workers.share(array)
    workers.submit("shared", jobs.add_in_place, shared, 1)
    workers.submit("direct", jobs.add_in_place, array, 2)
    array[:] = 0  # too late to reach either job
    tensor = torch.randn(1_000_000, generator=torch.Generator().manual_seed(0))
    workers.submit("torch", jobs.torch_sum, tensor)
    with pytest.raises(ValueError, match="already pending"):
        workers.submit("torch", jobs.torch_sum, tensor)
    results = {}
    for name, result in workers.results():
        results[name] = result
        if name == "shared":
            workers.submit("follow-up", jobs.add_in_place, shared, 3)
    for amount, name in enumerate(["shared", "direct", "follow-up"], start=1):
        np.testing.assert_array_equal(results[name], np.arange(50_000.0) + amount)
        assert results[name].flags.writeable
    assert results["torch"][1] == 1

    workers.submit("task 3", jobs.fail, log)
    with pytest.raises(MetamodelError) as caught:
        list(workers.results())
    assert str(caught.value) == "job 'task 3' failed: SimulatorError: knee bent to 7"
    assert caught.value.__cause__ is not None
    assert len(jobs.attempts(log)) == 1
    return results


def test_in_process_jobs_run_lazily_in_order_and_restore_threads(tmp_path):
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with open_workers(0) as workers:
            for name in "bca":
                workers.submit(name, jobs.record, tmp_path / "log")
            assert jobs.attempts(tmp_path / "log") == []
            for done, (name, _) in enumerate(workers.results()):
                assert (name, len(jobs.attempts(tmp_path / "log"))) == ("bca"[done], done + 1)
            exercise(workers, tmp_path / "failures")
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)


def test_misuse_is_refused():
    with pytest.raises(MetamodelError, match="0 or more"), open_workers(-1):
        pass
    with open_workers(0) as workers, pytest.raises(TypeError, match="top-level"):
        workers.submit("nested", len, [workers.share(1)])
    with pytest.raises(RuntimeError, match="closed"):
        workers.submit("late", len, [])


def test_unused_workers_import_neither_ray_nor_torch():
    code = """
import sys
from metamodel.workers import open_workers
with open_workers(2) as workers:
    print(list(workers.results()), {"ray", "torch"} & set(sys.modules))
"""
    assert python(code) == "[] set()\n"


def test_ray_imported_for_every_interface_is_refused():
    code = """
import ray
ray.init = None  # should the guard fail, nothing starts
from metamodel.errors import MetamodelError
from metamodel.workers import open_workers
try:
    with open_workers(1) as workers:
        workers.share(1)
except MetamodelError as error:
    print(error)
"""
    assert "already imported" in python(code, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1")


def test_only_the_launcher_starts_ray():
    root = Path(__file__).parents[1]
    words = ["ray" + ".init(", "cluster" + "_utils", "ray" + " start"]
    folders = ["metamodel", "planners", "envs", "configs", "tests", "benchmarks", "examples"]
    files = [file for folder in folders for file in (root / folder).rglob("*.py")]
    assert [file.name for file in files if any(word in file.read_text() for word in words)] == ["launcher.py"]


def test_embedded_ray_matches_in_process_and_leaves_nothing(tmp_path, monkeypatch, capfd):
    """One test, because each start of Ray takes seconds."""
    home = tmp_path / "home"
    home.mkdir()
    (tmp_path / "users_own_module.py").write_text("def answer():\n    return 42\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    import users_own_module

    with open_workers(0) as workers:
        expected = exercise(workers, tmp_path / "in process")
    environment = dict(os.environ)
    earlier = set(descendants(os.getpid()))

    with pytest.raises(MetamodelError, match="job 'doomed' failed: its worker crashed"), open_workers(1) as workers:
        results = exercise(workers, tmp_path / "on ray")
        workers.submit("answer", users_own_module.answer)
        workers.submit("home", Path.home)
        seen = dict(workers.results())
        assert seen["answer"] == 42
        assert (seen["home"] / "ray_bootstrap_config.yaml").is_file()
        assert dict(os.environ) == environment
        assert capfd.readouterr() == ("", "")
        processes = set(descendants(os.getpid())) - earlier
        listening = {c.laddr.ip for p in alive(processes) for c in p.net_connections() if c.status == "LISTEN"}
        assert listening and listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
        assert running("gcs_server", os.getpid()).environ()["RAY_AUTH_MODE"] == "token"
        workers.submit("doomed", jobs.crash, tmp_path / "crashes")
        list(workers.results())

    np.testing.assert_equal(results, expected)
    assert len(jobs.attempts(tmp_path / "crashes")) == 4
    assert alive(processes) == []
    assert not seen["home"].exists()
    assert dict(os.environ) == environment
    assert list(home.iterdir()) == []


@pytest.mark.parametrize(
    ("moment", "number", "status"),
    [("starting", signal.SIGINT, 130), ("working", signal.SIGINT, 130), ("working", signal.SIGKILL, -9)],
)
def test_nothing_outlives_a_stopped_driver(tmp_path, moment, number, status):
    driver = subprocess.Popen([sys.executable, jobs.__file__, tmp_path], start_new_session=True)
    try:
        if moment == "starting":
            jobs.wait_until(lambda: running("dashboard.py", driver.pid))
        else:
            jobs.wait_until(lambda: jobs.attempts(tmp_path / "log"))
        processes = descendants(driver.pid)
        home = Path(running("gcs_server", driver.pid).environ()["HOME"])
        # A terminal sends Ctrl-C to the whole group; kill -9 hits the driver alone.
        (os.killpg if number == signal.SIGINT else os.kill)(driver.pid, number)
        assert driver.wait(timeout=30) == status
    finally:
        driver.kill()
    jobs.wait_until(lambda: not alive(processes), seconds=20)
    jobs.wait_until(lambda: not home.exists(), seconds=20)
