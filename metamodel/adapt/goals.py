"""The goals that a policy learns for, so that it follows a new one with no practice."""

import torch
from torch import Tensor

from ..model.objective import OwnReward

KEPT = 64  # of the distinct goals that an agent has been given: the latest
ASCENTS = 60


def with_goal(goals: Tensor | None, goal: Tensor) -> Tensor:
    """[goals, goal] with the newest last."""
    others = goal[None][:0] if goals is None else goals[(goals != goal).any(1)]
    return torch.cat([others[1 - KEPT :], goal[None]])


def likely_goals(reward: OwnReward, given: Tensor) -> Tensor:
    """Those that were `given`, and in hindsight (Andrychowicz et al., 2017) those for which logged steps would have
    earned most. A goal that no step can satisfy, such as a weight, has no such best value, and adds none."""
    rows = reward.rows
    goals = given[-1].expand(*rows.reward.shape, -1).clone()
    stride = 0.1 * (given.abs().amax(0) + given.std(0, correction=0) + 1e-3).expand_as(goals).clone()
    first_stride = stride.clone()

    def earned(goals: Tensor) -> Tensor:
        return reward(rows.obs, rows.action, rows.next_obs, goals, rows.action)

    for _ in range(ASCENTS):  # by each entry in turn, with a stride that grows while it pays and shrinks when not
        for entry, axis in enumerate(torch.eye(goals.shape[-1]).to(goals)):
            tried = goals + axis * stride
            pays = earned(tried) > earned(goals)
            goals = tried.where(pays[..., None], goals)
            stride[..., entry] *= torch.where(pays, 1.2, -0.5)
    settled = (stride.abs() < 0.1 * first_stride).all(-1)
    return torch.cat([given, goals[settled]])
