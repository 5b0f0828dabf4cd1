"""Model-predictive control. A plan's score is

    sum over t < H of discount^t r(s_t, a_t)  [+ discount^H V(s_H)]

over sampled trajectories as in PETS (Chua et al., 2018); or with a policy's prior and its critic's V, as in TD-MPC
(Hansen et al., 2022).
"""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .dynamics import Dynamics, ParticleDynamics
from .optimisers import optimise
from .policy import Agent, Policy
from .settings import SearchSettings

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
        self.low, self.high = (
            bound if isinstance(bound, Tensor) else torch.from_numpy(np.array(bound, dtype=np.float32))
            for bound in (low, high)
        )
        self.device, self.half_range = self.low.device, (self.high - self.low) / 2
        self.generator = torch.Generator(self.device).manual_seed(seed)
        self.sampler = dynamics if self.settings.particles and isinstance(dynamics, ParticleDynamics) else None
        self.plan: Tensor | None = None

    def reset(self) -> None:
        self.plan = None

    def decide(self, obs: Tensor) -> Tensor:
        # Offsets start afresh: carried over, they would drift away from the guide.
        if self.plan is None or self.guide:
            self.plan = obs.new_zeros(len(obs), self.settings.horizon, len(self.low))
        best = optimise(lambda plans: self.score(obs, plans), self.plan, self.settings, self.generator)
        self.plan = torch.cat([best[:, 1:], torch.zeros_like(best[:, :1])], dim=1)
        return self._action(obs[:, None], best[:, :1])[:, 0]

    def score(self, obs: Tensor, plans: Tensor) -> Tensor:
        """The return [tasks, plans] of plans [tasks, plans, horizon, action] in [-1, 1], from obs [tasks, obs]."""
        particles = self.settings.particles if self.sampler else 1
        chunks = plans.split(max(1, CHUNK_ROWS // (particles * len(obs))), dim=1)
        return torch.cat([self._roll_out(obs, chunk, particles) for chunk in chunks], dim=1)

    def _roll_out(self, start: Tensor, plans: Tensor, particles: int) -> Tensor:
        rows = (particles, *plans.shape[:2]) if self.sampler else plans.shape[:2]
        obs = start[:, None].expand(*rows, -1)
        total, weight, penalty = obs.new_zeros(rows), obs.new_ones(rows), self.settings.penalty
        for planned in plans.unbind(2):
            action = self._action(obs, planned)
            if self.sampler:
                step = self.sampler.step_particles(obs, action.expand(*rows, -1), self.generator)
            else:
                step = self.dynamics.step(obs, action)
            total += weight * (step.reward - penalty * step.uncertainty if penalty else step.reward)
            weight = (weight * self.discount).masked_fill_(step.terminated, 0)
            obs = step.next_obs
        if self.guide:
            total += weight * self.guide.value(obs)
        return total.mean(0) if self.sampler else total

    def _action(self, obs: Tensor, planned: Tensor) -> Tensor:
        centre = self.guide.action(obs) if self.guide else (self.low + self.high) / 2
        return (centre + planned * self.half_range).clamp(self.low, self.high)
