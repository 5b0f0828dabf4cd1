"""Find the resets that nothing in a log marks."""

import numpy as np
from scipy.ndimage import maximum_filter

from .glitches import is_full_turn

LEAP = 3  # times the changes beside it, and the largest ordinary ones
LEAST_STEPS = 30  # in fewer, chance makes leaps


def find_resets(obs: np.ndarray, next_obs: np.ndarray, action: np.ndarray, is_step: np.ndarray) -> np.ndarray:
    """[rows] which of the steps are resets.

    A reset is a lone leap of the state. So is an impact, but that leaves most columns where they were, and does not
    come every so many steps; and so is the answer to a command.
    """
    if is_step.sum() < LEAST_STEPS:
        return np.zeros_like(is_step)
    with np.errstate(all="ignore"):
        change = np.nan_to_num(abs(next_obs - obs), posinf=0) * is_step[:, None]
    alone = change > LEAP * maximum_filter(change, footprint=[[1], [1], [0], [1], [1]], mode="constant")
    ordinary = np.quantile((change * ~alone)[is_step], 0.99, axis=0)
    moving = ordinary > 0  # unlike a set point or a switch
    change, alone, ordinary = change[:, moving], alone[:, moving], ordinary[moving]
    for column in range(len(ordinary)):
        leaps = change[:, column] > LEAP * ordinary[column]
        if is_full_turn(change[leaps, column]).all():
            change[leaps, column] = 0
    if not change.any():
        return np.zeros_like(is_step)
    resets = _time_limits(change, is_step) | _leaps_of_the_state(change / ordinary, alone, is_step)
    return resets & (_commanded(action, resets).sum() < 0.75 * resets.sum())


def _commanded(action: np.ndarray, leaps: np.ndarray) -> np.ndarray:
    """[leaps] whether each comes with an unusual command, or with one that is switched and stays so."""
    action = np.where(np.isfinite(action), action, np.nan_to_num(np.roll(action, 1, axis=0), posinf=0, neginf=0))
    low, high = np.quantile(action[~leaps], (0, 1), axis=0)
    moves = abs(np.diff(action, axis=0, prepend=action[:1]))
    switched = moves > LEAP * np.maximum(np.roll(moves, -1, axis=0), np.quantile(moves, 0.8, axis=0))
    return (switched | (abs(action - (low + high) / 2) > high - low))[leaps].any(1)


def _leaps_of_the_state(sizes: np.ndarray, alone: np.ndarray, is_step: np.ndarray) -> np.ndarray:
    """If the clear leaps mostly move most columns, all leaps are resets."""
    # At an episode's edge, a glitch looks like a lone leap.
    inside = np.pad(is_step, 1)[:-2] & np.pad(is_step, 1)[2:]
    clear = (alone & (sizes > LEAP)).any(1) & inside
    votes = (sizes[clear] > 1.5).mean(1) > 0.7
    has_resets = votes.any() and votes.mean() >= 0.5
    return has_resets & (clear | ((alone & (sizes > 1.5)).any(1) & ((sizes > 1.5).mean(1) >= 0.5)))


def _time_limits(change: np.ndarray, is_step: np.ndarray) -> np.ndarray:
    """Every so many steps since an episode's known start, if that is where the state moves most."""
    rows = np.arange(len(change))
    age = rows - np.maximum.accumulate(np.where(is_step, -1, rows))
    leap = (change / (change[is_step].mean(0) + 1e-30)).sum(1)
    ages = age[np.argsort(leap)[-5:]]
    for limit in sorted({n for top in ages for n in np.flatnonzero(top % np.arange(1, top + 1) == 0) + 1} - {1, 2}):
        ends = (age % limit == 0) & is_step
        others = leap[is_step & ~ends]
        # One leap or two must stand clear of all others, and divide the log evenly: any log has a largest step.
        bar = np.quantile(others, 0.99) if ends.sum() > 2 else 2 * others.max()
        enough = ends.sum() > 2 or (ends.any() and (age[is_step][-1] + 1) % limit == 0)
        if enough and (leap[ends] > bar).mean() >= 0.75:
            return ends
    return np.zeros_like(is_step)
