"""The model as mbrl-lib's `ModelEnv`, for its CEM, iCEM and MPPI agents."""

from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from ..planners.dynamics import EnsembleDynamics
from ._shared import BoundedDynamics, needs, rankable, spaces, state_to_plan_from, stepper

# Its own pins would downgrade Gymnasium, hence --no-deps.
with needs("mbrl-lib", "pip install --no-deps mbrl==0.2.0 && pip install hydra-core omegaconf termcolor tqdm"):
    import mbrl.models

__all__ = ["ModelEnv"]

State = dict[str, Tensor]


class ModelEnv(mbrl.models.ModelEnv):
    """mbrl-lib's planners always ask for samples, each particle from one member; `sample=False` gives the mean.

    With `trust=False`, the model is believed everywhere.
    """

    def __init__(self, dynamics: BoundedDynamics, *, sample: bool = True, seed: int = 0, trust: bool = True) -> None:
        model, (obs_space, action_space) = _Model(dynamics, sample, trust), spaces(dynamics, dynamics.obs_size)
        env = SimpleNamespace(observation_space=obs_space, action_space=action_space)
        super().__init__(env, model, model.ended, generator=torch.Generator(model.device).manual_seed(seed))


class _Model:
    """The part of `mbrl.models.Model` that its `ModelEnv` calls."""

    def __init__(self, dynamics: BoundedDynamics, sample: bool, trust: bool) -> None:
        self.dynamics, self.step, self.trust = dynamics, stepper(dynamics, trust), trust
        self.device, self.members = dynamics.action_low.device, getattr(dynamics, "members", None) if sample else None

    def reset(self, obs: np.ndarray, rng: torch.Generator) -> State:
        first = torch.randint(2**31, (), generator=rng, device=self.device)  # the member of the first row
        state = state_to_plan_from(self.dynamics, torch.tensor(obs, device=self.device))
        return {"obs": state, "first": first, "shown": torch.tensor(obs.shape[-1])}

    def sample(
        self, action: Tensor, state: State, deterministic: bool, rng: torch.Generator
    ) -> tuple[Tensor, Tensor, None, State]:
        given = state["obs"], action.float()
        if self.members and not deterministic:
            next_obs, reward, terminated = self._particles(*given, int(state["first"]), rng)
        else:
            next_obs, reward, terminated, _ = self.step(*given)
        self.terminated = terminated[:, None]
        return next_obs[:, : state["shown"]], rankable(reward)[:, None], None, state | {"obs": next_obs.clone()}

    def _particles(self, obs: Tensor, action: Tensor, first: int, rng: torch.Generator) -> list[Tensor]:
        """Every row is a particle. Those of one plan are neighbours, so they fall to different members."""
        rows = torch.arange(len(obs), device=self.device)
        # Trust needs every member. Without it, an ensemble can run each row through its own member alone.
        if not self.trust and isinstance(self.dynamics, EnsembleDynamics):
            members = self.dynamics.members
            dealt = (
                torch.arange(-(-len(obs) // members) * members, device=self.device)
                .view(-1, 1, members)
                .permute(2, 1, 0)
            )
            dealt = dealt % len(obs)
            path = self.dynamics.roll_out(obs[dealt], lambda *_: action[dealt], 1, rng, first)
            return [part[0, rows % members, 0, rows // members] for part in path[:3]]
        every = self.step(obs, action, member="all", sample=True, generator=rng)
        return [part[(first + rows) % len(part), rows] for part in every[:3]]

    def ended(self, action: Tensor, next_obs: Tensor) -> Tensor:
        """mbrl-lib refuses termination from `sample`, but calls this straight after it."""
        return self.terminated
