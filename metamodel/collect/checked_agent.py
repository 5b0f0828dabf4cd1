"""The boundary to a user's agent or expert: whatever it raises or returns amiss is named."""

from collections.abc import Callable
from traceback import extract_tb
from typing import Any

import numpy as np
import torch

from ..errors import MetamodelError
from ..planners.checks import finite_copy


def users_call(who: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """With gradients on, as in a program of the user's own."""
    try:
        with torch.enable_grad():
            return function(*arguments)
    except (Exception, SystemExit) as error:
        place = "".join(f" ({frame.filename}, line {frame.lineno})" for frame in extract_tb(error.__traceback__)[1:2])
        raise MetamodelError(f"{who} raised {type(error).__name__}: {error}{place}") from error


def users_action(who: str, act: Callable[[np.ndarray], Any], obs: np.ndarray, size: int) -> torch.Tensor:
    action = torch.atleast_1d(finite_copy(f"the action of {who}", users_call(who, act, obs.copy())))
    if action.shape != (size,):
        raise MetamodelError(f"{who} returned an action of shape {tuple(action.shape)}, which must be ({size},)")
    return action
