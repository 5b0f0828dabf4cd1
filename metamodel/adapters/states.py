"""For a model with history or exogenous inputs: follow a real system's state, and give any planner a forecast."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..errors import MetamodelError
from ..planners.checks import finite_copy, whole_number
from ..planners.dynamics import Step
from ._shared import checked

__all__ = ["Forecasting", "next_state"]

Array = ArrayLike | Tensor


@torch.no_grad()
def next_state(dynamics: Any, state: Array, action: Array, obs: Array, exogenous: Array | None = None) -> np.ndarray:
    """The state after `action` was taken in `state`, and `obs` and `exogenous` were then measured."""
    readings = dynamics.state(obs, exogenous)[..., : dynamics.layout.present]
    before, taken = (finite_copy(*named).to(readings) for named in (("state", state), ("action", action)))
    if before.shape[-1:] != (dynamics.obs_size,):
        raise MetamodelError(f"state must be [..., {dynamics.obs_size}], not {list(before.shape)}")
    # Through the model, since `guided` and `UnitActions` alone know what command their action stood for.
    after = dynamics.step(before, taken).next_obs.clone()
    after[..., : dynamics.layout.present] = readings
    return after.numpy(force=True)


class Forecasting:
    """A model whose state is that of `dynamics`, then the exogenous inputs of the next `steps` steps. Those move up
    by one at each step, and the last is held. So a library needs no notion of a forecast."""

    def __init__(self, dynamics: Any, steps: int) -> None:
        self.dynamics, self.steps = checked(dynamics), whole_number("steps", steps, 1)
        if not getattr(getattr(dynamics, "layout", None), "exogenous", 0):
            raise MetamodelError("this model was trained without exogenous inputs, so there is nothing to forecast")
        self._now = slice(dynamics.layout.observed, dynamics.layout.present)
        self._inputs, self._inner_size = dynamics.layout.exogenous, dynamics.obs_size
        self.obs_size, self.members = dynamics.obs_size + steps * self._inputs, dynamics.members
        self.action_low, self.action_high = dynamics.action_low, dynamics.action_high

    def with_forecast(self, state: Array, exogenous: Array) -> np.ndarray:
        """From a state of `dynamics` [..., state], and inputs [..., rows, k] from now on, as `agent.act` takes them."""
        state, forecast = finite_copy("state", state), torch.atleast_2d(finite_copy("exogenous", exogenous))
        if state.shape[-1:] != (self._inner_size,):
            raise MetamodelError(f"state must be [..., {self._inner_size}], not {list(state.shape)}")
        fits = forecast.shape[:-2] in ((), state.shape[:-1])
        if not (fits and forecast.shape[-1] == self._inputs and forecast.shape[-2]):
            raise MetamodelError(f"exogenous must be [..., rows, {self._inputs}], not {list(forecast.shape)}")
        state[..., self._now] = forecast[..., 0, :]
        ahead = forecast[..., torch.arange(1, self.steps + 1).clamp(max=forecast.shape[-2] - 1), :].flatten(-2)
        return torch.cat([state, ahead.expand(*state.shape[:-1], -1)], dim=-1).numpy()

    def step(self, obs: Tensor, action: Tensor, **options: Any) -> Step:
        if obs.shape[-1:] != (self.obs_size,):
            raise MetamodelError(f"obs must be [..., {self.obs_size}], from `with_forecast`, not {list(obs.shape)}")
        state, ahead = obs[..., : self._inner_size], obs[..., self._inner_size :]
        step = self.dynamics.step(state, action, exogenous=ahead[..., : self._inputs], **options)  # type: ignore[call-arg]
        ahead = torch.cat([ahead[..., self._inputs :], ahead[..., -self._inputs :]], dim=-1).to(step.next_obs)
        return step._replace(next_obs=torch.cat([step.next_obs, ahead.expand(*step.reward.shape, -1)], dim=-1))
