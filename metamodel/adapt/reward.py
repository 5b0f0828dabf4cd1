"""A reward of the user's own."""

from contextlib import suppress

import torch
from torch import Tensor

from ..data.logs import Transitions
from ..errors import MetamodelError
from ..model.dynamics import Reward


class CheckedReward:
    """The user's function, given tensors of its own. A few logged rows show its faults before any learning.

    One that cannot be differentiated, as through NumPy, is given plain values. The critic then carries its slope.
    """

    def __init__(self, reward: Reward, logged: Transitions) -> None:
        self.reward, self.has_gradient = reward, False
        rows = logged.rows(torch.arange(2 * 3 * 7, device=logged.obs.device).view(2, 3, 7) % logged.size)
        given = rows.obs, rows.action, rows.next_obs
        try:
            self(*given)
        except MetamodelError:
            raise
        except (TypeError, IndexError, RuntimeError, AttributeError, ValueError) as error:
            advice = "reward must be a function of three tensors [..., dim]: obs, action and next_obs"
            raise MetamodelError(f"{advice} ({error})") from error
        with torch.enable_grad(), suppress(RuntimeError):
            leaves = [x.requires_grad_() for x in given]
            torch.autograd.grad(reward(*(x.clone() for x in leaves)).sum(), leaves, allow_unused=True)
            self.has_gradient = True

    def __call__(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        with torch.set_grad_enabled(self.has_gradient and torch.is_grad_enabled()):
            value = self.reward(obs.clone(), action.clone(), next_obs.clone())
        if not isinstance(value, Tensor) or value.shape != obs.shape[:-1] or value.is_complex():
            got = f"of shape {[*value.shape]}" if isinstance(value, Tensor) else type(value).__name__
            raise MetamodelError(f"for obs {[*obs.shape]}, reward must return a tensor {[*obs.shape[:-1]]}, not {got}")
        if not value.isfinite().all():
            raise MetamodelError("reward returned a NaN or an infinity; it is also given states beyond the logs")
        return value.to(obs)
