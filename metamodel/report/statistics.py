"""Estimates over runs. A run's tasks share its model, so only runs are treated as a sample."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

RESAMPLES = 2000


class Estimate(NamedTuple):
    """With its 95% interval, which one seed cannot give."""

    value: float
    low: float | None = None
    high: float | None = None


def mean_over_seeds(values: Sequence[float] | np.ndarray) -> Estimate:
    """A bootstrap of three seeds would be far too narrow."""
    return mean_interval(values)


def mean_interval(values: Sequence[float] | np.ndarray) -> Estimate:
    """By Student's t."""
    mean = float(np.mean(values))
    if len(values) < 2:
        return Estimate(mean)
    half = float(stats.t.ppf(0.975, len(values) - 1) * np.std(values, ddof=1) / len(values) ** 0.5)
    return Estimate(mean, mean - half, mean + half)


def interquartile_mean(returns: np.ndarray) -> Estimate:
    """Of returns [seeds, tasks]: each seed's mean over the middle half of its tasks."""
    return mean_over_seeds(stats.trim_mean(returns, 0.25, axis=1))


def probability_of_improvement(ours: np.ndarray, theirs: np.ndarray, comparable: np.ndarray | None = None) -> Estimate:
    """The chance that a random seed of ours [seeds, tasks] beats one of theirs in a random task, ties counting half.

    `comparable` [our seeds, their seeds] marks the pairs that had the same tasks, if not all did.
    """
    wins = (np.sign(ours[:, None] - theirs).mean(-1) + 1) / 2
    if comparable is not None and not comparable.all():
        by_run = [row[same].mean() for row, same in zip(wins, comparable, strict=True) if same.any()]
        mean, low, high = mean_over_seeds(by_run)
        return Estimate(mean, low and max(low, 0), high and min(high, 1))
    if min(wins.shape) < 2:
        return Estimate(float(wins.mean()))
    rng = np.random.default_rng(0)
    rows, columns = (rng.integers(count, size=(RESAMPLES, count)) for count in wins.shape)
    resampled = wins[rows[:, :, None], columns[:, None]].mean((1, 2))
    return Estimate(float(wins.mean()), *np.quantile(resampled, [0.025, 0.975]).tolist())
