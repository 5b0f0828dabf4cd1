"""Which rows of a log are steps: those whose outcome it shows. Columns are arrays, under our key names."""

from collections.abc import Callable

import numpy as np

from .doubts import doubt
from .order import jumps
from .resets import find_resets

Columns = dict[str, np.ndarray]


def with_flags(columns: Columns) -> Columns:
    """With both flags, of which the last row has one. Without `truncated`, a jump ends an episode."""
    unset = np.zeros(len(columns["obs"]), bool)
    terminated, truncated = columns.get("terminated", unset), columns.get("truncated", unset)
    if "truncated" not in columns and "next_obs" in columns:
        truncated = jumps(columns["obs"], columns["next_obs"])
    return columns | {"terminated": terminated, "truncated": np.append(truncated[:-1], True) & ~terminated}


def known_steps(columns: Columns, place: Callable[[int], str], marked: bool) -> Columns:
    """Without the rows whose outcome is unknown or is a reset. `marked` logs flag all of their resets.

    Without `next_obs`, a row's outcome is the following row, unless it ends its episode.
    """
    columns = with_flags(columns)
    obs, ends = columns["obs"], columns["terminated"] | columns["truncated"]
    unknown = np.zeros_like(ends) if "next_obs" in columns else ends
    next_obs = columns["next_obs"] if "next_obs" in columns else np.roll(obs, -1, axis=0)
    # A vector environment resets itself, and gives the next episode's start as the last step's outcome.
    runs_on = ends & ~unknown & ~jumps(obs, next_obs)
    if runs_on.any() or not marked:
        is_step = np.append((~ends | runs_on)[:-1], ~unknown[-1])
        leaps = find_resets(obs, next_obs, columns["action"], is_step)
        resets = np.zeros_like(ends) if marked else leaps & ~ends
        if (leaps & runs_on).sum() >= runs_on.sum() / 2:
            resets |= runs_on
        if resets.any():
            doubt(place(int(resets.argmax())), "the state leaps here, as at a reset; every such leap ends an episode")
        unknown, ends = unknown | resets, ends | resets
    if not unknown.any():
        return columns
    return _without_last_rows(columns | {"next_obs": next_obs}, unknown, ends)


def _without_last_rows(columns: Columns, dropped: np.ndarray, ends: np.ndarray) -> Columns:
    """The step before each takes over its ending, and any reward that belongs to that ending."""
    heirs = np.flatnonzero(dropped[1:] & ~ends[:-1])
    terminated, truncated = columns["terminated"].copy(), columns["truncated"].copy()
    terminated[heirs] = terminated[heirs + 1]
    truncated[heirs] = ~terminated[heirs]
    changed = {"terminated": terminated, "truncated": truncated}
    if "reward" in columns and len(heirs):
        reward = changed["reward"] = columns["reward"].copy()
        known = np.nan_to_num(reward, posinf=0, neginf=0)
        last, low, high = known[heirs + 1], known[~dropped].min(), known[~dropped].max()
        is_bonus = np.maximum(last - high, low - last) > 3 * (high - low)
        reward[heirs] += last * (terminated[heirs] | is_bonus)
    return {name: column[~dropped] for name, column in (columns | changed).items()}
