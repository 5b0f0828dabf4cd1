"""Model-predictive control. A plan's score is

    sum over t < H of discount^t r(s_t, a_t)  [+ discount^H V(s_H)]

over sampled trajectories as in PETS (Chua et al., 2018); or with a policy's prior and its critic's V, as in TD-MPC
(Hansen et al., 2022).
"""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .checks import finite_copy, whole_number
from .dynamics import Dynamics, ParticleDynamics
from .optimisers import optimise
from .policy import Agent, Policy
from .settings import MetamodelError, SearchSettings

CHUNK_ROWS = 10_240  # trajectories rolled out at once: bounds memory, whatever the number of plans


class MPC(Agent):
    """Searches action sequences in a model and takes the best one's first action.

    With a `guide`, a plan is a sequence of offsets from the guide's own actions, and its critic values
    the state where the plan ends.
    """

    def __init__(
        self,
        dynamics: Dynamics,
        low: ArrayLike | Tensor,
        high: ArrayLike | Tensor,
        settings: SearchSettings | None = None,
        guide: Policy | None = None,
        discount: float = 1.0,
        seed: int = 0,
    ) -> None:
        self.dynamics, self.guide, self.discount = dynamics, guide, discount
        self.settings = settings or SearchSettings()
        if not callable(getattr(dynamics, "step", None)) or not isinstance(self.settings, SearchSettings):
            raise MetamodelError("MPC takes an object with step(obs, action), two bounds, and SearchSettings")
        self.settings.check()
        self.device = low.device if isinstance(low, Tensor) else torch.device("cpu")
        self.low, self.high = (finite_copy(name, x).to(self.device) for name, x in (("low", low), ("high", high)))
        if self.low.ndim != 1 or not len(self.low) or self.low.shape != self.high.shape or (self.low > self.high).any():
            raise MetamodelError(f"low and high must both be [action], with low up to high, not {low!r} and {high!r}")
        if not (isinstance(discount, int | float | np.number) and 0 <= discount <= 1):
            raise MetamodelError(f"discount must be from 0 to 1, not {discount!r}")
        self.obs_size, self.half_range = getattr(dynamics, "obs_size", None), (self.high - self.low) / 2
        self.generator = torch.Generator(self.device).manual_seed(whole_number("seed", seed, -(2**63)))
        self.decisions = 0
        self.sampler = dynamics if self.settings.particles and isinstance(dynamics, ParticleDynamics) else None
        self.step = dynamics.step if self.settings.penalty else getattr(dynamics, "step_mean", dynamics.step)
        self.plan: Tensor | None = None

    def reset(self) -> None:
        self.plan = None

    def decide(self, obs: Tensor) -> Tensor:
        # Offsets start afresh: carried over, they would drift away from the guide.
        if self.plan is None or self.guide or len(self.plan) != len(obs):
            self.plan = obs.new_zeros(len(obs), self.settings.horizon, len(self.low))
        best = optimise(lambda plans: self.score(obs, plans), self.plan, self.settings, self.generator)
        self.decisions += 1  # with fewer particles than members, the members take turns
        self.plan = torch.cat([best[:, 1:], torch.zeros_like(best[:, :1])], dim=1)
        return self._action(obs[:, None], best[:, :1])[:, 0]

    def score(self, obs: Tensor, plans: Tensor) -> Tensor:
        """The return [tasks, plans] of plans [tasks, plans, horizon, action] in [-1, 1], from obs [tasks, obs]."""
        particles = self.settings.particles if self.sampler else 1
        chunks = plans.split(max(1, CHUNK_ROWS // (particles * len(obs))), dim=1)
        return torch.cat([self._roll_out(obs, chunk, particles) for chunk in chunks], dim=1)

    def _roll_out(self, start: Tensor, plans: Tensor, particles: int) -> Tensor:
        rows = (particles, *plans.shape[:2]) if self.sampler else plans.shape[:2]
        obs = start[:, None].expand(*rows, -1).clone()  # a user's step may change it
        total, weight, penalty = obs.new_zeros(rows), obs.new_ones(rows), self.settings.penalty
        for planned in plans.unbind(2):
            action = self._action(obs, planned)
            if self.sampler:
                step = self.sampler.step_particles(obs, action.expand(*rows, -1), self.generator, self.decisions)
            else:
                step = self.step(obs, action)
            if getattr(getattr(step, "reward", None), "shape", None) != total.shape:
                raise MetamodelError(f"step must return a Step of tensors, here with a reward of shape {[*rows]}")
            total += weight * (step.reward - penalty * step.uncertainty if penalty else step.reward)
            weight = (weight * self.discount).masked_fill_(step.terminated, 0)
            obs = step.next_obs
        if self.guide:
            total += weight * self.guide.value(obs)
        return total.mean(0) if self.sampler else total

    def _action(self, obs: Tensor, planned: Tensor) -> Tensor:
        centre = self.guide.action(obs) if self.guide else (self.low + self.high) / 2
        return (centre + planned * self.half_range).clamp(self.low, self.high)
