"""The model as a TorchRL environment that takes any batch, and TorchRL's planners in any units of action."""

from typing import Any

import torch
from numpy.typing import ArrayLike
from packaging.version import Version
from torch import Tensor

from ._shared import BoundedDynamics, as_starts, needs, rankable, state_to_plan_from, stepper

INSTALL = "pip install 'torchrl>=0.15'"

with needs("TorchRL", INSTALL):
    import torchrl
    from tensordict import TensorDict, TensorDictBase
    from torchrl import modules
    from torchrl.data import Bounded, Composite, Unbounded
    from torchrl.envs import ActionScaling, EnvBase, TransformedEnv
    from torchrl.modules.planners.common import MPCPlannerBase

# Older planners may cut every candidate short once one is done, and would plan badly without a word.
if Version(torchrl.__version__).release < (0, 15):
    raise ImportError(f"this adapter needs a newer TorchRL than {torchrl.__version__}; install it with: {INSTALL}")

__all__ = ["CEMPlanner", "MPPIPlanner", "ModelEnv"]


class ModelEnv(EnvBase):
    """Stateless: it steps the "observation" it is given. A reset draws a row of `starts` [N, obs].

    Where those are bare observations of a model with history, the rest of each state is kept under "past".
    With `trust=False`, the model is believed everywhere.
    """

    batch_locked = False

    def __init__(self, dynamics: BoundedDynamics, starts: ArrayLike | Tensor, *, trust: bool = True) -> None:
        step, low, high = stepper(dynamics, trust), dynamics.action_low, dynamics.action_high
        super().__init__(device=low.device)
        self.dynamics, self._model_step = dynamics, step
        rows, self.shown = as_starts(starts, dynamics)
        self.starts = torch.from_numpy(rows).to(low.device)
        self.generator = torch.Generator(low.device).manual_seed(0)
        self.observation_spec = Composite({key: Unbounded(x.shape) for key, x in self._entries(self.starts[0]).items()})
        self.state_spec = self.observation_spec.clone()
        self.action_spec = Bounded(low, high)
        self.reward_spec = Unbounded((1,))

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        step = self._model_step(self._state(tensordict), tensordict["action"])
        reward, ended = rankable(step.reward)[..., None], step.terminated[..., None]
        outcome = self._entries(step.next_obs) | {"reward": reward, "terminated": ended, "done": ended.clone()}
        return TensorDict(outcome, tensordict.batch_size, self.device)

    def _reset(self, tensordict: TensorDictBase | None) -> TensorDictBase:
        shape = self.batch_size if tensordict is None else tensordict.batch_size
        rows = torch.randint(len(self.starts), (*shape, 1), generator=self.generator, device=self.device)
        return TensorDict(self._entries(self.starts[rows].squeeze(-2)), shape, self.device)

    def _entries(self, state: Tensor) -> dict[str, Tensor]:
        if self.shown == self.dynamics.obs_size:
            return {"observation": state}
        return {"observation": state[..., : self.shown], "past": state[..., self.shown :]}

    def _state(self, tensordict: TensorDictBase) -> Tensor:
        if "past" in tensordict:
            return torch.cat([tensordict["observation"], tensordict["past"]], dim=-1)
        state = state_to_plan_from(self.dynamics, tensordict["observation"])
        tensordict.update(self._entries(state))  # a rollout stacks its steps, so all need the same entries
        return state

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self.generator.manual_seed(seed)


class _InAnyUnits(MPCPlannerBase):
    """TorchRL's planners draw their first candidates from N(0, 1) whatever the bounds. These search from -1 to 1."""

    def __init__(self, env: EnvBase, *args: Any, **kwargs: Any) -> None:
        spec = env.action_spec
        scale = ((spec.high - spec.low) / 2).masked_fill(spec.high == spec.low, 1)
        scaling = ActionScaling(
            in_keys=[], out_keys=[], in_keys_inv=["action"], loc=spec.low.lerp(spec.high, 0.5), scale=scale
        )
        super().__init__(TransformedEnv(env, scaling, auto_unwrap=False), *args, **kwargs)
        self.action_spec = spec  # of what it returns

    def planning(self, tensordict: TensorDictBase) -> Tensor:
        return self.action_spec.low.lerp(self.action_spec.high, (super().planning(tensordict) + 1) / 2)


class CEMPlanner(_InAnyUnits, modules.CEMPlanner):
    """It starts each decision afresh, so by default it takes more steps than a search that keeps its plan."""

    def __init__(
        self,
        env: EnvBase,
        planning_horizon: int = 10,
        optim_steps: int = 8,
        num_candidates: int = 200,
        top_k: int = 16,
        **options: Any,
    ) -> None:
        super().__init__(env, planning_horizon, optim_steps, num_candidates, top_k, **options)


class MPPIPlanner(_InAnyUnits, modules.MPPIPlanner):
    """Takes the arguments of TorchRL's."""
