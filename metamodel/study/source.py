"""Which code is running, for the record of a study."""

import subprocess
from importlib.metadata import version
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
CODE = ("metamodel", "planners", "envs", "configs")


def source_version() -> str:
    """A checkout's commit, with a + if its code has changed since. Of an installed copy, the version number."""
    if not (CHECKOUT / ".git").exists():
        return version("metamodel")

    def git(*words: str) -> str:
        return subprocess.run(["git", *words], cwd=CHECKOUT, capture_output=True, text=True).stdout.strip()

    try:
        return git("rev-parse", "--short=7", "HEAD") + "+" * bool(git("status", "--porcelain", "--", *CODE))
    except FileNotFoundError:  # no git
        return version("metamodel")
