"""A policy does not plan, so before it leaves it is tried against its limits in the model."""

import torch
from torch import Tensor

from ..model.dynamics import TaskDynamics
from ..planners.limits import Limits
from .export import ExportedPolicy

STEPS, STARTS = 500, 6
MARGINS = 3  # times a plan's: a policy cannot correct for what the model has wrong
BEYOND = (1.5, 3.0)  # goals are also tried so many times as far from their mean


@torch.no_grad()
def holds_limits(
    policy: ExportedPolicy, dynamics: TaskDynamics, limits: Limits, starts: Tensor, goals: Tensor | None
) -> bool:
    """On runs from `starts`. With `goals` [goals, goal], it first bounds the policy's goal on each side where some
    lead it too near a limit, as a reference governor does."""
    starts = starts[torch.linspace(0, len(starts) - 1, STARTS).long()]

    def oversteps(goals: Tensor | None, is_cautious: bool) -> Tensor:
        """[goals or 1]. A run that starts beyond a limit must come back, and stay. A cautious trial has noise, each
        member by itself, and the margins."""
        count, aims = (1, None) if goals is None else (len(goals), goals.repeat_interleave(STARTS, 0))
        first = starts.repeat(dynamics.members if is_cautious else 1, 1, count, 1)
        generator = torch.Generator(starts.device).manual_seed(0) if is_cautious else None
        path = dynamics.roll_out(first, lambda _, state: policy(state, aims), STEPS, generator, 0)
        is_beyond = ~(limits.beyond(path.next_obs) + is_cautious * MARGINS * limits.margins[-1] <= 0)
        is_beyond &= (path.terminated.cumsum(0) == path.terminated)[..., None]
        has_left = is_beyond & (is_beyond.cumprod(0) == 0)
        return (has_left.any(0) | is_beyond[-1]).any(0).view(count, -1).any(1)

    if goals is not None:
        goals = torch.cat([goals, *(goals.mean(0).lerp(goals, factor) for factor in BEYOND)])
        if not (fails := oversteps(goals, is_cautious=True)).all():
            (low, high), failed = goals[~fails].aminmax(dim=0), goals[fails]
            policy.goal_bounds[0] = low.where((failed < low).any(0), -torch.inf)
            policy.goal_bounds[1] = high.where((failed > high).any(0), torch.inf)
    return not oversteps(goals, is_cautious=False).any()
