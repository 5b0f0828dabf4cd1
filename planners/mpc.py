"""Model-predictive control. A plan's score is

    sum over t < H of discount^t r(s_t, a_t)  [+ discount^H V(s_H)]

over sampled trajectories as in PETS (Chua et al., 2018); or with a policy's prior and its critic's V, as in TD-MPC
(Hansen et al., 2022). Each r is charged for the model's distrust, by the rule in `trust.py`.
"""

from functools import partial
from typing import cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional as F

from .checks import finite_copy, true_or_false, whole_number
from .dynamics import Dynamics, EnsembleDynamics, step_by_step
from .limits import Limits
from .optimisers import optimise
from .policy import Agent, Policy
from .settings import MetamodelError, SearchSettings
from .trust import cautious_path

CHUNK_ROWS = 5120  # trajectories rolled out at once: bounds memory, and keeps a layer near the cache


class MPC(Agent):
    """Searches action sequences in a model and takes the best one's first action.

    With a `guide`, a plan is a sequence of offsets from the guide's own actions, and its critic values
    the state where the plan ends. With `trust=False`, the model is believed everywhere.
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
        limits: Limits | None = None,
        *,
        trust: bool = True,
    ) -> None:
        self.dynamics, self.guide, self.discount, self.limits = dynamics, guide, discount, limits
        self.settings, self.trust = settings or SearchSettings(), true_or_false("trust", trust)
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
        self.seed, self.decisions = whole_number("seed", seed, -(2**63)), 0
        self.generator = torch.Generator(self.device).manual_seed(self.seed)
        self.is_ensemble = isinstance(dynamics, EnsembleDynamics)
        self.samples = bool(self.is_ensemble and self.settings.particles)
        self.plan: Tensor | None = None

    def reset(self) -> None:
        self.plan = None

    def state(self) -> dict[str, Tensor]:
        state = {"decisions": torch.tensor(self.decisions)}
        return state if self.plan is None else state | {"plan": self.plan}

    def restore(self, state: dict[str, Tensor]) -> None:
        self.decisions, self.plan = int(state["decisions"]), state.get("plan")

    def decide(self, obs: Tensor) -> Tensor:
        # Seeded anew, so that its state holds no generator's, which would tie it to one device.
        self.generator.manual_seed(hash((self.seed, self.decisions)))
        # Offsets start afresh: carried over, they would drift away from the guide.
        if self.plan is None or self.guide or len(self.plan) != len(obs):
            self.plan = obs.new_zeros(len(obs), self.settings.horizon, len(self.low))
        centre = self._centre(obs[:, None])
        best = optimise(partial(self._score, obs, centre), self.plan, self.settings, self.generator)
        self.decisions += 1  # with fewer particles than members, the members take turns
        self.plan = F.pad(best[:, 1:], (0, 0, 0, 1))
        return (centre + best[:, :1] * self.half_range).clamp(self.low, self.high)[:, 0]

    def score(self, obs: Tensor, plans: Tensor) -> Tensor:
        """The return [tasks, plans] of plans [tasks, plans, horizon, action] in [-1, 1], from obs [tasks, obs]."""
        return self._score(obs, self._centre(obs[:, None]), plans)

    def _score(self, obs: Tensor, centre: Tensor, plans: Tensor) -> Tensor:
        particles = self.settings.particles if self.samples else 1
        chunks = plans.split(max(1, CHUNK_ROWS // (particles * len(obs))), dim=1)
        returns, overstep, beyond = torch.cat(
            [self._roll_out(obs, centre, chunk, particles) for chunk in chunks], dim=2
        )
        if not self.limits:
            return returns
        # Whatever the reward's units, a plan that oversteps comes after all that do not, and the more the later.
        self.holds_limits = bool((beyond.amin(1) <= 0).all())
        least, most = returns.aminmax(dim=1, keepdim=True)
        place = (overstep[:, None] <= overstep[..., None]).float().mean(-1)
        return returns.where(overstep == 0, least - (most - least + 1e-6 * most.abs() + 1e-12) * place)

    def _roll_out(self, start: Tensor, centre: Tensor, plans: Tensor, particles: int) -> Tensor:
        """[3, tasks, plans] returns, squared oversteps of the margins, and the farthest that a limit is passed."""
        rows = (particles, *plans.shape[:2]) if self.samples else plans.shape[:2]
        offsets = (plans * self.half_range[..., None, :]).unbind(2)

        def act(step: int, obs: Tensor) -> Tensor:
            action = (self._centre(obs) if step else centre) + offsets[step]
            return action.clamp(self.low, self.high).expand(*rows, -1)

        obs, steps = start[:, None].expand(*rows, -1), len(offsets)
        if self.is_ensemble:
            ensemble, generator = cast(EnsembleDynamics, self.dynamics), self.generator if self.samples else None
            path = ensemble.roll_out(obs, act, steps, generator, self.decisions, self.trust)
        else:
            path = step_by_step(self.dynamics, obs, act, steps)
        path = cautious_path(path) if self.trust else path
        rewards = torch.cat([path.reward, self.guide.value(path.next_obs[-1])[None]]) if self.guide else path.reward
        weights = (self.discount * ~path.terminated[: len(rewards) - 1]).cumprod(0)
        total = rewards[0] + (weights * rewards[1:]).sum(0)
        overstep = beyond = total
        if self.limits:
            overstep = self.limits.overstep(obs, path.next_obs).relu().square().sum((0, -1))
            beyond = self.limits.beyond(path.next_obs).amax((0, -1))
        measures = torch.stack([total, overstep, beyond])
        return measures.mean(1) if self.samples else measures

    def _centre(self, obs: Tensor) -> Tensor:
        """What a plan's offsets are from."""
        return self.guide.action(obs) if self.guide else (self.low + self.high) / 2
