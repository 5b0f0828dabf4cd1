"""The correction that a context adds to the ensemble, beyond z and the motors. With f a member's standardised change of
state, x its inputs and h its last hidden layer,

    change = (1 - share) f + [x, 1, h] W

With a `share` of 1 and no weight on h, a linear model has taken the network's place.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .domain import side_by_side


class Residual(NamedTuple):
    weights: Tensor  # [members, tasks, features, obs] W
    share: Tensor  # [1, tasks, 1, 1]
    widening: Tensor  # [1, tasks, 1, obs] added to the log variance of the ensemble's noise
    persistence: Tensor  # [1, tasks, 1, obs] the correlation of one step's error with the next one's

    @staticmethod
    def stack(residuals: Sequence["Residual | None"]) -> "Residual | None":
        """Side by side, as more tasks."""
        if not (some := next(filter(None, residuals), None)):
            return None
        nothing = Residual(*map(torch.zeros_like, some))
        return Residual(*(torch.cat(parts, 1) for parts in zip(*(each or nothing for each in residuals), strict=True)))

    def corrected(self, mean: Tensor, x: Tensor, hidden: Tensor) -> Tensor:
        return torch.addcmul(regressors(x, hidden) @ self.weights, 1 - self.share, mean)


def regressors(x: Tensor, hidden: Tensor) -> Tensor:
    return side_by_side(F.pad(x, (0, 1), value=1.0), hidden)
