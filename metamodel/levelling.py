"""When a stage of learning may stop short of its budget: one rule for all stages and all families."""

from collections.abc import Sequence
from math import ceil

import numpy as np

TOLERANCE = 0.005  # of all that has been gained
CLEAR_GAIN = 20.0  # times the scores' noise: a stage that has yet to start learning has not levelled off
FEWEST_SCORES, LEAST_SHARE = 4, 0.1  # of the budget; learning often pauses early on
ANNEALING_SHARE, FINAL_RATE = 0.25, 0.05


class Budget:
    """At most `most` steps. Once the scores have levelled off, a last stretch anneals the learning rate.

    It follows from the scores alone, so a resumed stage finds it again by recording them again.
    """

    def __init__(self, most: int, untrained: float) -> None:
        self.most = self.end = most
        self.untrained = untrained
        self.scores: list[float] = []
        self.levelled_at: int | None = None

    def record(self, step: int, score: float, grain: int) -> None:
        """Scores come evenly spaced, and higher is better. An early end is a multiple of `grain`."""
        self.scores.append(score)
        end = grain * ceil((1 + ANNEALING_SHARE) * step / grain)
        if step >= LEAST_SHARE * self.most and end < self.end and has_levelled_off(self.scores, self.untrained):
            self.levelled_at, self.end = step, end

    def annealing(self, step: int) -> float:
        """The factor on the learning rate that the whole budget would have had at this step."""
        if self.levelled_at is None:
            return 1.0
        return max(FINAL_RATE, (self.end - step) / (self.end - self.levelled_at))


def has_levelled_off(scores: Sequence[float], untrained: float) -> bool:
    """Whether the second half of the work so far added next to nothing to the best score of the first."""
    if len(scores) < FEWEST_SCORES:
        return False
    half, gain = len(scores) // 2, max(scores) - untrained
    noise = -np.diff(scores[half:]).clip(max=0).mean()  # setbacks alone, so that steady progress is not noise
    return bool(gain > CLEAR_GAIN * noise and max(scores) - max(scores[:half]) <= TOLERANCE * gain + noise)
