"""Tell time limits from terminations, where a layout's files do not. The logs are changed in place."""

from pathlib import Path

import torch

from .doubts import doubt
from .logs import Logs


def mark_time_limits(source: Path, logs: Logs) -> None:
    """Many collectors set `terminals` at the time limit too. That is the greatest length, if episodes share it."""
    starts, lengths = logs.episodes
    ends = (starts + lengths - 1)[lengths == lengths.max()]
    # Shuffled rows have no lengths to go by.
    if len(ends) > 1 and lengths.max() > 1 and logs.data.terminated[ends].any():
        logs.data.terminated[ends], logs.data.truncated[ends] = False, True
        doubt(source, f"terminals after {int(lengths.max())} steps, the greatest length, are taken as a time limit")


def mark_terminations(source: Path, logs: Logs, whole_episodes: bool = True) -> None:
    """With no flags, an episode short of the longest was terminated. Unless `whole_episodes`, a task's last was cut."""
    starts, lengths = logs.episodes
    ends = (starts + lengths - 1)[lengths < lengths.max()]
    ends = ends if whole_episodes else ends[~torch.isin(ends + 1, logs.offsets)]
    if len(ends):
        logs.data.terminated[ends], logs.data.truncated[ends] = True, False
        doubt(
            source,
            f"no row is flagged, so {len(ends):,} episodes under {int(lengths.max())} steps are taken as terminated",
        )
