"""The model as mbrl-lib's `ModelEnv`, for its CEM, iCEM and MPPI agents."""

from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from ..planners.dynamics import EnsembleDynamics, Step
from ._shared import BoundedDynamics, checked, needs, rankable, spaces

# Its own pins would downgrade Gymnasium, hence --no-deps.
with needs("mbrl-lib", "pip install --no-deps mbrl==0.2.0 && pip install hydra-core omegaconf termcolor tqdm"):
    import mbrl.models

__all__ = ["ModelEnv"]

State = dict[str, Tensor]


class ModelEnv(mbrl.models.ModelEnv):
    """mbrl-lib's planners always ask for samples, each particle from one member; `sample=False` gives the mean."""

    def __init__(self, dynamics: BoundedDynamics, *, sample: bool = True, seed: int = 0) -> None:
        model, (obs_space, action_space) = _Model(checked(dynamics), sample), spaces(dynamics)
        env = SimpleNamespace(observation_space=obs_space, action_space=action_space)
        super().__init__(env, model, model.ended, generator=torch.Generator(model.device).manual_seed(seed))


class _Model:
    """The part of `mbrl.models.Model` that its `ModelEnv` calls."""

    def __init__(self, dynamics: BoundedDynamics, sample: bool) -> None:
        self.dynamics, self.device = dynamics, dynamics.action_low.device
        self.sampler = dynamics if sample and isinstance(dynamics, EnsembleDynamics) else None

    def reset(self, obs: np.ndarray, rng: torch.Generator) -> State:
        first = torch.randint(2**31, (), generator=rng, device=self.device)  # the member of the first row
        return {"obs": torch.tensor(obs, device=self.device), "first": first}

    def sample(
        self, action: Tensor, state: State, deterministic: bool, rng: torch.Generator
    ) -> tuple[Tensor, Tensor, None, State]:
        obs, action = state["obs"], action.float()
        if self.sampler and not deterministic:
            # Every row is a particle. Those of one plan are neighbours, so they fall to different members.
            path = self.sampler.roll_out(
                obs[:, None, None], lambda *_: action[:, None, None], 1, rng, int(state["first"])
            )
            next_obs, reward, terminated = (part[0, :, 0, 0] for part in path)
            step = Step(next_obs, reward, terminated, torch.zeros_like(reward))
        else:
            step = self.dynamics.step(obs, action)
        self.terminated = step.terminated[:, None]
        return step.next_obs, rankable(step.reward)[:, None], None, state | {"obs": step.next_obs.clone()}

    def ended(self, action: Tensor, next_obs: Tensor) -> Tensor:
        """mbrl-lib refuses termination from `sample`, but calls this straight after it."""
        return self.terminated
