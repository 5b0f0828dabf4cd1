"""The package as users get it: built from the checkout, installed elsewhere, and run among their own files."""

import os
import shutil
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path
from site import getsitepackages as site_packages

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from small_runs import POINT, outcome, small_run

ROOT = Path(__file__).parents[1]
PLACES = {"metamodel": ".", "configs": "configs", "envs": "envs", "planners": "planners"}
PIP_FLAGS = ("--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")


def run(*words, **options):
    done = subprocess.run([str(word) for word in words], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done


def install(source, target):
    run(sys.executable, "-m", "pip", "install", *PIP_FLAGS, "--no-compile", "--target", target, source)
    return contents(target / "metamodel")


def contents(folder, place="."):
    return {place / path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_main_job_runs_from_a_wheel_and_from_git(shared_folder, tmp_path):
    source, site, work = tmp_path / "source", tmp_path / "site", tmp_path / "work"
    expected = {}
    for name, place in PLACES.items():
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__", ".*"))
        expected |= contents(source / name, place)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    options = "user.name=test", "user.email=test@example.org", "commit.gpgsign=false", "core.compression=0"
    git = "git", "-C", source, *(word for option in options for word in ("-c", option))
    for words in (["init"], ["add", "."], ["commit", "--message", "Test"]):
        run(*git, *words)
    run(sys.executable, "-m", "pip", "wheel", *PIP_FLAGS, "--wheel-dir", tmp_path, source)

    # Both hold every file of the source, so one run speaks for both.
    assert install(f"git+{source.as_uri()}", tmp_path / "from git") == expected
    assert install(next(tmp_path.glob("*.whl")), site) == expected
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"metamodel", "bin"}

    editable = tmp_path / "editable"
    run(sys.executable, "-m", "pip", "install", *PIP_FLAGS, "--target", editable, "--editable", source)
    script = f"import site, sys; site.addsitedir({str(editable)!r}); sys.path += {site_packages()!r}; "
    script += "import metamodel.planners.settings as found; print(found.__file__)"
    found = run(sys.executable, "-S", "-c", script, cwd=tmp_path).stdout
    assert Path(found.strip()).resolve() == source.resolve() / "planners" / "settings.py"

    for name in ("envs", "configs", "planners"):
        (work / name).mkdir(parents=True)
        (work / name / "__init__.py").write_text("raise RuntimeError('this package belongs to the user')")
    # With -m, the user's folder comes first on the path.
    run(sys.executable, "-m", "metamodel", "train", *POINT, cwd=work, env=_environment(site))
    assert outcome(work / "runs" / "point_goal") == outcome(small_run(shared_folder, tmp_path / "from checkout"))
    assert all(any((site / "metamodel" / place / "__pycache__").iterdir()) for place in PLACES.values())


def test_the_source_archive_holds_all_that_its_tests_read(tmp_path):
    folders = *PLACES, "benchmarks", "docs", "examples", "tests"
    patterns = [f"{folder}/**/*" for folder in folders] + ["results/*.*", "results/*/study.json"]
    patterns += ["*.md", "pyproject.toml", "constraints.txt", "Makefile", "MANIFEST.in", "LICENSE"]
    files = (path for pattern in patterns for path in ROOT.glob(pattern) if path.is_file() and path.suffix != ".pyc")
    source, needed = tmp_path / "source", {path.relative_to(ROOT).as_posix() for path in files}
    for name in needed:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name)
    run(sys.executable, "-c", "from setuptools.build_meta import build_sdist; build_sdist('..')", cwd=source)
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as archive:
        assert needed - {name.partition("/")[2] for name in archive.getnames()} == set()
    assert "tests/conftest.py" in needed


def _environment(site):
    """Bytecode is left on, to show which copy of the package ran."""
    return os.environ | {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": ""}


def test_every_dependency_has_a_tested_version_within_its_range():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = [Requirement(line) for line in lines if line and not line.startswith("#")]
    tested = {canonicalize_name(pin.name): [s.version for s in pin.specifier if "=" in s.operator] for pin in pins}
    for group in (project["dependencies"], *project["optional-dependencies"].values()):
        for wanted in map(Requirement, group):
            assert all(version in wanted.specifier for version in tested[canonicalize_name(wanted.name)]), wanted
