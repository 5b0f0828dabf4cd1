"""Limits on observations, as planners hold them."""

from typing import NamedTuple

import torch
from torch import Tensor


class LimitWarning(UserWarning):
    """No plan holds a limit."""


class Limits(NamedTuple):
    columns: Tensor  # [limits] of the state; one with a limit on both sides comes twice
    signs: Tensor  # [limits] 1 for an upper limit, and -1 for a lower one
    values: Tensor  # [limits]
    scales: Tensor  # [limits] what makes oversteps of different columns comparable
    margins: Tensor  # [steps, limits] how far from its limit each step of a plan keeps, in scales
    reserve: float = 0.0  # the share of the room that is left which a plan keeps clear of besides

    def beyond(self, obs: Tensor) -> Tensor:
        """[..., limits] in scales. It is negative within a limit."""
        return self.signs * (obs[..., self.columns] - self.values) / self.scales

    def overstep(self, start: Tensor, path: Tensor) -> Tensor:
        """[steps, ..., limits] the same along a path [steps, ..., obs], with the margins. The last one holds."""
        margins = self.margins[torch.arange(len(path), device=path.device).clamp(max=len(self.margins) - 1)]
        margins = margins.view(len(path), *[1] * (path.ndim - 2), -1)
        return self.beyond(path) + margins + self.reserve * (-self.beyond(start) - margins).relu()
