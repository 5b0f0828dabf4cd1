"""pytorch-mppi's controller on the model."""

from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..planners.checks import finite_copy
from ._shared import BoundedDynamics, checked, needs, rankable, state_to_plan_from

with needs("pytorch-mppi", "pip install pytorch-mppi"):
    import pytorch_mppi

__all__ = ["MPPI"]


class MPPI(pytorch_mppi.MPPI):
    """`options` are those of `pytorch_mppi.MPPI`; the bounds, the device and `noise_sigma` default to the model's.

    Its cost function sees only the state after a step, so a state here is [obs, last reward, ended].
    `command` and `get_rollouts` take the model's own states.
    """

    def __init__(self, dynamics: BoundedDynamics, **options: Any) -> None:
        self._model, low, high = checked(dynamics), dynamics.action_low, dynamics.action_high
        low, high = (bound / options.get("u_scale", 1) for bound in (low, high))
        self._middle = (low + high) / 2
        noise = ((high - low) / 4).masked_fill(high == low, 1)  # an action that never varied must not make it singular
        defaults = {"noise_sigma": noise.square().diag(), "u_min": low, "u_max": high, "u_init": self._middle}
        options = defaults | {"device": low.device} | options
        super().__init__(self._advance, lambda state, action, time=0: -state[..., -2], dynamics.obs_size + 2, **options)
        if options.get("U_init") is None:
            self._centre_plan()

    def reset(self) -> None:
        super().reset()
        self._centre_plan()

    @torch.no_grad()
    def command(self, state: ArrayLike | Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return super().command(self._widen(state), *args, **kwargs).clone()  # or it would be a view of the plan

    def get_rollouts(self, state: ArrayLike | Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return super().get_rollouts(self._widen(state), *args, **kwargs)[..., :-2]

    def _centre_plan(self) -> None:
        """The library draws a first plan around 0, which may lie far outside the bounds."""
        self.U: Tensor = (self.U + self._middle.to(self.U)).clamp(self.u_min, self.u_max)

    def _compute_total_cost_batch(self) -> Tensor:
        """The library charges for a plan's distance from 0. Here that is from the middle of the bounds."""
        cost = super()._compute_total_cost_batch()
        self.cost_total = cost - (self._middle.to(cost) * self._compute_action_cost(self.noise)).sum((1, 2))
        return self.cost_total

    def _widen(self, values: ArrayLike | Tensor) -> Tensor:
        state = state_to_plan_from(self._model, finite_copy("obs", values))
        return torch.nn.functional.pad(state.to(self.d, self.dtype), (0, 2))

    def _advance(self, state: Tensor, action: Tensor, time: int = 0) -> Tensor:
        obs, ended = state[..., :-2], state[..., -1:] > 0
        step = self._model.step(obs, action)
        reward = rankable(step.reward)[..., None].masked_fill(ended, 0)
        return torch.cat([obs.where(ended, step.next_obs), reward, ended | step.terminated[..., None]], dim=-1)
