"""Which code is running, for the record of a study."""

import subprocess
from pathlib import Path

from ..migrations import RELEASE

CHECKOUT = Path(__file__).parents[2]
CODE = ("metamodel", "planners", "envs", "configs")


def source_version() -> str:
    """A checkout's commit, with a + if its code has changed since. Of an installed copy, the version number."""
    if not (CHECKOUT / ".git").exists():
        return RELEASE

    def git(*words: str) -> str:
        return subprocess.run(["git", *words], cwd=CHECKOUT, capture_output=True, text=True).stdout.strip()

    try:
        return git("rev-parse", "--short=7", "HEAD") + "+" * bool(git("status", "--porcelain", "--", *CODE))
    except FileNotFoundError:  # no git
        return RELEASE
