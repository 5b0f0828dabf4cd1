"""Beside the first release, which is taken from the repository's history: the main job, and one decision."""

import json
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from .processes import measure
from .timing import Figure, Figures, beside

RELEASE, ROOT = "d6a5ea0", Path(__file__).parent.parent
SEED = 101  # with the first run of the study `default`


def whole_run(keep: Path) -> Figures:
    """`metamodel train --env hopper_param` with an empty cache and 2 workers; one run each"""
    shutil.rmtree(keep, ignore_errors=True)
    seeds, figures = [f"--set={key}={SEED}" for key in ("seed", "collect.seed", "tasks.seed")], {}
    with _environments() as environments:
        for name, environment in environments.items():
            (folder := keep.absolute() / name).mkdir(parents=True)
            command = "-m", "metamodel", "train", "--env=hopper_param", "--workers=2", "--out=run", *seeds
            seconds, peak = measure(*command, cwd=folder, env=environment | {"METAMODEL_CACHE": str(folder / "cache")})
            results = json.loads((folder / "run" / "results.json").read_text())
            figures |= {f"{name}, s": seconds, f"{name}, peak MB": peak}
    figures[f"now, share of {RELEASE}'s time"] = figures["now, s"] / figures[f"{RELEASE}, s"]
    figures |= {f"now, {stage}, s": seconds for stage, seconds in results["seconds"].items()}
    return {name: Figure.of([value]) for name, value in figures.items()}


def deciding() -> Figures:
    """One decision of each version's own hopper, on one thread in float32: an episode's median, 5 times in turn"""
    seconds, script = defaultdict(list), [sys.executable, Path(__file__).with_name("one_episode.py")]
    with _environments() as environments:
        for _ in range(5):
            for name, environment in environments.items():
                seconds[name].append(float(subprocess.check_output(script, env=environment)))
    shares = [now / then for now, then in zip(seconds["now"], seconds[RELEASE], strict=True)]
    return beside(RELEASE, seconds) | {f"now, share of {RELEASE}'s time": Figure.of(shares)}


@contextmanager
def _environments() -> Iterator[dict[str, dict[str, str]]]:
    """In which `import metamodel` finds the release, or the checkout. They share all other packages."""
    with TemporaryDirectory() as folder:
        flags = "--quiet", "--no-deps", "--no-build-isolation", "--target", folder
        subprocess.run([sys.executable, "-m", "pip", "install", *flags, f"git+{ROOT.as_uri()}@{RELEASE}"], check=True)
        yield {name: os.environ | {"PYTHONPATH": path} for name, path in ((RELEASE, folder), ("now", str(ROOT)))}
