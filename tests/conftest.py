import os

# Before any import: Ray reads the first when a library imports it, and torch the second.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
from filelock import FileLock
from tiny import point_context

import metamodel


def pytest_collection_modifyitems(items):
    """Tests of `point_run` go first, to one process, so that the other does not wait while it is trained."""
    items.sort(key=lambda item: "point_run" not in item.fixturenames)


@pytest.fixture(scope="session", autouse=True)
def shared_folder(tmp_path_factory):
    """One folder for all of pytest-xdist's processes. It holds the dataset cache, so the user's is left alone."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    os.environ["METAMODEL_CACHE"] = str(folder / "cache")
    return folder


@pytest.fixture(autouse=True)
def undrawn_reports(request, monkeypatch):
    """Drawing is half the time of a small run, so only the tests marked `draws` have figures in their reports."""
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr("metamodel.report.page._images", lambda *_: {})


@pytest.fixture(scope="session")
def point_run(shared_folder):
    """A finished `point_goal` run at the default preset. Copy it before writing to it."""
    folder = shared_folder / "point_run"
    with FileLock(shared_folder / "point_run.lock"):
        if not (folder / "report.html").exists():
            metamodel.train(folder, env="point_goal", quiet=True)
    return folder


@pytest.fixture(scope="session")
def point_model(point_run):
    return metamodel.load(point_run)


@pytest.fixture
def point_dynamics(point_model):
    """The model conditioned on `tiny.GOAL`."""
    return point_model.condition(**point_context())
