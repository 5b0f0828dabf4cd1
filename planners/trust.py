"""How a search is kept from a model's mistakes. A step earns

    reward - (1 - trust^4) * stake

where the stake is its reward's lead over the worst one. A step that has lost half its trust also leads nowhere, so no
plan can jump through it to a better state.
"""

import torch
from torch import Tensor

from .dynamics import Path, Step

# A plan is judged in a few steps, so each must bear what its doubt would cost the later ones. At 2, a search on the
# cheetah is still fooled; from 3 to 7 it runs.
CAUTION = 4
LOST = 0.5


def cautious_step(step: Step, obs: Tensor) -> Step:
    """What a step from `obs` is worth to a planner or a learner. One that is lost stays at `obs`."""
    is_lost = step.trust.to(step.next_obs.device)[..., None] < LOST
    next_obs = obs.to(step.next_obs).where(is_lost, step.next_obs)
    return step._replace(next_obs=next_obs, reward=_charged(step.reward, step.trust, step.stake))


def cautious_path(path: Path) -> Path:
    """The same for a path that has been rolled out. From a step that is lost, it earns the worst."""
    if path.trust is None:
        return path
    trust = path.trust * (path.trust.cummin(0).values >= LOST)
    return path._replace(reward=_charged(path.reward, trust, path.stake))


def _charged(reward: Tensor, trust: Tensor, stake: Tensor | None) -> Tensor:
    """For a model that names no stake, the worst reward is the least of those at hand."""
    if stake is None:
        stake = reward - reward.nan_to_num(torch.inf, neginf=torch.inf).min() if reward.numel() else reward
    return torch.addcmul(reward, trust**CAUTION - 1, stake)
