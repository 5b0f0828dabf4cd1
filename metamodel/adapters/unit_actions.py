"""Any dynamics with actions from -1 to 1, for algorithms that search around 0 with a spread of 1."""

from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..planners.checks import finite_copy
from ..planners.dynamics import Step
from ._shared import BoundedDynamics, checked

__all__ = ["UnitActions"]


class UnitActions:
    """All but its actions is that of `dynamics`. Send the real system `action(unit)`."""

    def __init__(self, dynamics: BoundedDynamics) -> None:
        self.dynamics: Any = checked(dynamics)
        self.obs_size, self._low, self._high = dynamics.obs_size, dynamics.action_low, dynamics.action_high
        self.action_low, self.action_high = -torch.ones_like(self._low), torch.ones_like(self._low)
        self.members, self.layout, self.state = (
            getattr(dynamics, name, None) for name in ("members", "layout", "state")
        )

    def action(self, unit: ArrayLike | Tensor) -> Any:
        """In the system's units: a tensor if `unit` is one, and otherwise an array."""
        given = unit if isinstance(unit, Tensor) else finite_copy("action", unit)
        action = self._low.lerp(self._high, (given.to(self._low).clamp(-1, 1) + 1) / 2)
        return action if isinstance(unit, Tensor) else action.numpy(force=True)

    def step(self, obs: Tensor, action: Tensor, **options: Any) -> Step:
        return self.dynamics.step(obs, self.action(action), **options)
