"""The model as a TorchRL environment that takes any batch, as its `CEMPlanner` needs."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from numpy.typing import ArrayLike
from packaging.version import Version
from torch import Tensor

from ._shared import BoundedDynamics, as_starts, checked, needs, rankable, state_to_plan_from

INSTALL = "pip install 'torchrl>=0.15'"

with needs("TorchRL", INSTALL):
    import torchrl
    from tensordict import TensorDict, TensorDictBase
    from torchrl.data import Bounded, Composite, Unbounded
    from torchrl.envs import EnvBase
    from torchrl.modules import CEMPlanner, MPPIPlanner

# Older planners may cut every candidate short once one is done, and would plan badly without a word.
if Version(torchrl.__version__).release < (0, 15):
    raise ImportError(f"this adapter needs a newer TorchRL than {torchrl.__version__}; install it with: {INSTALL}")

__all__ = ["ModelEnv"]


class ModelEnv(EnvBase):
    """Stateless: it steps the "observation" it is given. A reset draws a row of `starts` [N, obs].

    Where those are bare observations of a model with history, the rest of each state is kept under "past".
    """

    batch_locked = False

    def __init__(self, dynamics: BoundedDynamics, starts: ArrayLike | Tensor) -> None:
        low, high = checked(dynamics).action_low, dynamics.action_high
        super().__init__(device=low.device)
        self.dynamics = dynamics
        rows, self.shown = as_starts(starts, dynamics)
        self.starts = torch.from_numpy(rows).to(low.device)
        self.generator = torch.Generator(low.device).manual_seed(0)
        self.observation_spec = Composite({key: Unbounded(x.shape) for key, x in self._entries(self.starts[0]).items()})
        self.state_spec = self.observation_spec.clone()
        self.action_spec = Bounded(low, high)
        self.reward_spec = Unbounded((1,))

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        step = self.dynamics.step(self._state(tensordict), tensordict["action"])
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


def _in_any_units(planning: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """TorchRL's planners draw their first candidates from N(0, 1) whatever the bounds, and have the spec project them.
    On a `ModelEnv`, that one draw is spread over the bounds, so that the search is the same in any units."""

    @wraps(planning)
    def plan(planner: Any, tensordict: TensorDictBase) -> Tensor:
        if not isinstance(getattr(planner.env, "base_env", planner.env), ModelEnv):
            return planning(planner, tensordict)
        spec = planner.env.action_spec

        def project_first(draw: Tensor) -> Tensor:
            del vars(spec)["project"]
            return spec.project(spec.low.lerp(spec.high, (draw + 1) / 2))

        vars(spec)["project"] = project_first
        try:
            return planning(planner, tensordict)
        finally:
            vars(spec).pop("project", None)

    return plan


for _planner in (CEMPlanner, MPPIPlanner):  # they have no hook for the start of a search
    _planner.planning = _in_any_units(_planner.planning)
