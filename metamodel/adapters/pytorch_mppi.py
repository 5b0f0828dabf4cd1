"""pytorch-mppi's controller on the model."""

from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..planners.checks import finite_copy, whole_number
from ._shared import BoundedDynamics, needs, rankable, state_to_plan_from, stepper

with needs("pytorch-mppi", "pip install pytorch-mppi"):
    import pytorch_mppi

__all__ = ["MPPI"]

NOISE = 0.35  # half ranges of an action


class MPPI(pytorch_mppi.MPPI):
    """`options` are those of `pytorch_mppi.MPPI`. The bounds, the device and `noise_sigma` default to the
    model's. Each command refines the plan `iterations` times. With `trust=False`, the model is believed
    everywhere.

    Its cost function sees only the state after a step, so a state here is [obs, last reward, ended].
    `command` and `get_rollouts` take the model's own states.
    """

    def __init__(self, dynamics: BoundedDynamics, *, trust: bool = True, iterations: int = 3, **options: Any) -> None:
        self._model, self._step = dynamics, stepper(dynamics, trust)
        self.iterations = whole_number("iterations", iterations, 1)
        low, high = (bound / options.get("u_scale", 1) for bound in (dynamics.action_low, dynamics.action_high))
        self._middle = (low + high) / 2
        # An action that never varied must not make it singular.
        noise = (NOISE * (high - low) / 2).masked_fill(high == low, 1)
        defaults = {"noise_sigma": noise.square().diag(), "u_min": low, "u_max": high, "u_init": self._middle}
        defaults |= {"device": low.device, "lambda_": 0.3}
        options = defaults | {"num_samples": 128, "horizon": 12} | options
        super().__init__(self._advance, lambda state, action, time=0: -state[..., -2], dynamics.obs_size + 2, **options)
        # The library also charges for a plan's distance from 0, which is no part of the task and depends on its units.
        # It has no option for that, so its version is bounded.
        self._compute_action_cost = torch.zeros_like
        if options.get("U_init") is None:
            self._centre_plan()

    def reset(self) -> None:
        super().reset()
        self._centre_plan()

    @torch.no_grad()
    def command(self, state: ArrayLike | Tensor, shift_nominal_trajectory: bool = True, info: Any = None) -> Tensor:
        state = self._widen(state)
        for iteration in range(self.iterations):
            action = super().command(state, shift_nominal_trajectory and not iteration, info)
        return action.clone()  # or it would be a view of the plan

    def get_rollouts(self, state: ArrayLike | Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return super().get_rollouts(self._widen(state), *args, **kwargs)[..., :-2]

    def _centre_plan(self) -> None:
        """The library draws a first plan around 0, which may lie far outside the bounds."""
        self.U: Tensor = (self.U + self._middle.to(self.U)).clamp(self.u_min, self.u_max)

    def _widen(self, values: ArrayLike | Tensor) -> Tensor:
        state = state_to_plan_from(self._model, finite_copy("obs", values))
        return torch.nn.functional.pad(state.to(self.d, self.dtype), (0, 2))

    def _advance(self, state: Tensor, action: Tensor, time: int = 0) -> Tensor:
        obs, ended = state[..., :-2], state[..., -1:] > 0
        step = self._step(obs, action)
        reward = rankable(step.reward)[..., None].masked_fill(ended, 0)
        return torch.cat([obs.where(ended, step.next_obs), reward, ended | step.terminated[..., None]], dim=-1)
