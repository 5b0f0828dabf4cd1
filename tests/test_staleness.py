"""After an edit to anything of the user's that a result came from, that result is not used again."""

import importlib
import json
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import tomli_w

from metamodel import MetamodelError
from metamodel.collect.dataset import Dataset
from metamodel.run.fingerprint import fingerprint
from metamodel.run.folder import open_run
from metamodel.run.sources import run_config
from metamodel.study.grid import read_study
from metamodel.study.record import Record
from metamodel.workers.users_code import code_digest, users_modules

FAMILY = """
import json, numpy
from metamodel.envs import with_delay
from . import parts

def later():
    import importlib, lazy_helper
    return importlib.import_module("named_helper"), "assets", "arm.xml"

Late = with_delay("point_goal", parts.DELAY)
"""
FILES = {
    "plants/__init__.py": "",
    "plants/late.py": FAMILY,
    "plants/parts.py": "from deep_helper import DELAY\n",
    "plants/assets/arm.xml": "<mujoco/>\n",
    "deep_helper.py": "DELAY = 1\n",
    "lazy_helper.py": "",
    "named_helper.py": "",
}
OBJECTIVE = {
    "aim.py": "import aim_helper\nfrom metamodel.methods.focal import Focal as Aim\n",
    "aim_helper.py": "",
}
OTHERS = {"plants/unused.py": "", "logs/task.csv": "x\n1\n"}
SETTINGS = {"env": "plants.late:Late", "method": "aim:Aim"}


def forget_modules():
    for name in [name for name in sys.modules if name.split(".")[0] in ("plants", "aim") or name.endswith("_helper")]:
        if str(Path.cwd()) in str(getattr(sys.modules[name], "__file__", "")):
            del sys.modules[name]
    importlib.invalidate_caches()


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for name, text in (FILES | OBJECTIVE | OTHERS).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    settings = "".join(f'{key} = "{value}"\n' for key, value in SETTINGS.items())
    (tmp_path / "study.toml").write_text(f'{settings}data = "logs"')
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    forget_modules()


def edit(name):
    Path(name).write_text(Path(name).read_text() + "\n")


def study():
    return read_study(Path("study.toml"), Path("out"))


def identities():
    """Of the cached dataset, the run and the study's cell, as a new process would find them."""
    forget_modules()
    (cell,) = study().cells  # before any of the user's modules is imported
    config = run_config(SETTINGS)
    dataset = Dataset(config)
    return dataset.folder, fingerprint(config, None, dataset), cell.name


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        *((name, [True, True, True]) for name in FILES),
        *((name, [False, True, True]) for name in OBJECTIVE),
        ("logs/task.csv", [False, False, True]),
        ("plants/unused.py", [False, False, False]),
    ],
)
def test_an_edit_renames_what_depends_on_it_and_nothing_else(name, changed):
    before = identities()
    Record(study(), Path("out")).folder.mkdir()
    Record(study(), Path("out")).save()
    edit(name)
    assert [old != new for old, new in zip(before, identities(), strict=True)] == changed


def test_libraries_are_not_the_users_code():
    helpers = {"deep_helper", "lazy_helper", "named_helper"}
    assert users_modules("plants.late").keys() == {"plants", "plants.late", "plants.parts", *helpers}


def test_a_module_that_runs_as_it_was_before_an_edit_is_refused():
    module = importlib.import_module("deep_helper")
    before = code_digest("plants.late")
    edit("deep_helper.py")
    with pytest.raises(MetamodelError, match=r"deep_helper\.py has changed since it was imported"):
        code_digest("plants.late")
    importlib.reload(module)
    assert code_digest("plants.late") != before


def test_runs_and_studies_that_recorded_no_helpers_go_on():
    config = run_config({"env": "point_goal", "method": "aim:Aim"})
    Path("run").mkdir()
    stored = asdict(config) | {"format_version": 3, "data_fingerprint": "8e298873aa574e43"}  # of aim.py alone
    Path("run/config.toml").write_text(tomli_w.dumps(stored))

    def go_on():
        forget_modules()
        with open_run(Path("run"), replace(config, data_fingerprint=fingerprint(config, None, None))):
            pass

    go_on()
    edit("aim.py")
    with pytest.raises(MetamodelError, match="the module of aim:Aim has changed"):
        go_on()

    Path("out").mkdir()
    Record(study(), Path("out")).save()
    stored = json.loads(Path("out/study.json").read_text())
    del stored["cells"][0]["asked"]["inputs"]
    stored["cells"][0]["run"] = "earlier"
    Path("out/study.json").write_text(json.dumps(stored))
    assert [cell.name for cell in study().cells] == ["earlier"]
