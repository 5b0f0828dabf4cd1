"""From an observation to an action: the state, what lies ahead, and the planner that is told both."""

import warnings
from dataclasses import fields

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..config import Planner
from ..data.logs import Transitions
from ..errors import MetamodelError
from ..model.objective import Objective, Outlook
from ..planners.checks import finite_copy
from ..planners.gradient import GradientMPC
from ..planners.limits import LimitWarning
from ..planners.mpc import MPC
from ..planners.policy import Agent, Policy
from ..storage import Tensors, nested, section
from .aims import with_margins
from .context import check_exogenous
from .disturbance import WINDOW, disturbance
from .goals import with_goal
from .knowledge import Knowledge
from .recent import Recent


class Steering:
    def __init__(self, objective: Objective, asked: Planner) -> None:
        self.objective, self.asked = objective, asked
        self.recent, self.outlook = Recent(), Outlook()
        self.goals: Tensor | None = None  # [goals, goal] that it has been given, the latest last
        self.has_warned = False
        self.planner = Agent()  # until it adopts some knowledge

    def adopt(self, knowledge: Knowledge, latest: Transitions, seed: int) -> None:
        """With no policy for the user's reward as it now is, it searches without one."""
        model, estimates, objective = knowledge.model, [knowledge.estimate], self.objective
        dynamics, policy = model.dynamics(estimates, objective.reward), model.wired(estimates, *knowledge.controller)
        if objective.limits:
            rows = latest if latest.size else model.memory.data
            objective = objective._replace(limits=with_margins(objective.limits, model.dynamics(estimates), rows))
        name = self.asked
        if name in ("policy", "guided") and not knowledge.has_policy_for(objective.reward):
            name = "mpc"
        planner = model.planner(name, dynamics, policy, seed, objective)
        if isinstance(planner, GradientMPC) and isinstance(self.planner, GradientMPC):
            planner.restore(self.planner.state())
        self.dynamics, self.policy, self.planner, self.objective = dynamics, policy, planner, objective
        self.layout, self.follows_policy = dynamics.layout, name in ("policy", "guided")

    def reset(self) -> None:
        self.planner.reset()
        self.recent, self.has_warned = Recent(), False

    @property
    def latest_aim(self) -> Outlook:
        return Outlook(None if self.goals is None else self.goals[None, -1:])

    def look_ahead(self, goal: ArrayLike | None, exogenous: ArrayLike | None) -> None:
        """Takes in the goal and the exogenous inputs of the next decision."""
        reward, device = self.objective.reward, self.dynamics.device
        check_exogenous(self.layout, exogenous)
        forecast = None if exogenous is None else _steps("exogenous", exogenous, self.layout.exogenous).to(device)
        if goal is None and self.objective.has_goal:
            raise MetamodelError("the reward names a goal, so `act` needs one: pass goal=")
        if goal is None:
            self.outlook = Outlook(None, forecast)
            return
        if not (reward and "goal" in reward.extras):
            raise MetamodelError("a goal needs a reward that names it: reward=lambda obs, action, next_obs, goal: ...")
        preview = _steps("goal", goal, None if self.goals is None else self.goals.shape[1]).to(device)
        if self.goals is None:
            reward.check(preview[0])
        self.goals, self.outlook = with_goal(self.goals, preview[0]), Outlook(preview[:, None], forecast)

    def decide(self, obs: Tensor, quiet: bool) -> Tensor:
        planner, recent, outlook = self.planner, self.recent, self.outlook
        readings = obs if outlook.exogenous is None else torch.cat([obs, outlook.exogenous[0].expand(len(obs), -1)], 1)
        state = self._move_on(readings)
        last_action = None if recent.action is None else recent.action[:, None]
        lasting = None if recent.trail is None else disturbance(self.dynamics, recent.trail)
        policy = self.policy if outlook.goal is None else self.policy.aiming(outlook.goal[0])
        if isinstance(planner, Policy):
            planner = policy
        elif isinstance(planner, MPC | GradientMPC) and (
            self.objective.reward or lasting is not None or self.layout.exogenous
        ):
            planner.dynamics = self.dynamics.facing(outlook._replace(last_action=last_action, disturbance=lasting))
        if isinstance(planner, MPC) and planner.guide:
            planner.guide = policy
        action = planner.decide(state)
        recent.action, recent.is_open = action.clamp(*self.objective.bounds) if self.objective.bounds else action, True
        if not (planner.holds_limits or self.has_warned or quiet):
            warnings.warn("no plan holds the limits, so the agent oversteps them as little as it can", LimitWarning, 5)
        self.has_warned |= not planner.holds_limits
        return recent.action

    def last_exogenous(self) -> Tensor | None:
        return self.outlook.exogenous[:1] if self.recent.is_open and self.outlook.exogenous is not None else None

    def observed(self, step: Transitions) -> Transitions:
        """A row of readings as one of states; or no row, while too much of its past is only assumed."""
        recent, layout = self.recent, self.layout
        if recent.is_open and recent.state is not None and len(recent.state) == 1:
            recent.state = torch.cat([step.obs, recent.state[:, layout.present :]], dim=1)
        else:  # another controller acted
            self._move_on(step.obs)
        assert recent.state is not None
        recent.action, recent.is_open = step.action, False
        step = step._replace(obs=recent.state, next_obs=layout.shifted(recent.state, step.action, step.next_obs))
        if step.terminated:
            self.recent = Recent()
        return step if recent.steps >= layout.least_known or step.terminated else step.rows(slice(0))

    def tensors(self) -> Tensors:
        recent = {each.name: getattr(self.recent, each.name) for each in fields(Recent)}
        margins = self.objective.limits.margins if self.objective.limits else None
        own = recent | {"goals": self.goals, "exogenous": self.outlook.exogenous, "margins": margins}
        known = {name: torch.as_tensor(value).clone() for name, value in own.items() if value is not None}
        return known | nested("search", self.planner.state())

    def restore(self, tensors: Tensors) -> None:
        state, action, trail, self.goals = map(tensors.get, ("state", "action", "trail", "goals"))
        self.recent = Recent(state, action, int(tensors["steps"]), bool(tensors["is_open"]), trail)
        self.outlook = Outlook(None, tensors.get("exogenous"))
        if self.objective.limits:
            self.objective.limits.margins.copy_(tensors["margins"])
        if self.goals is not None and self.objective.reward:
            self.objective.reward.check(self.goals[-1])
        self.planner.restore(section("search", tensors))

    def _move_on(self, readings: Tensor) -> Tensor:
        layout, is_tracking = self.layout, self.asked == "gradient" or self.objective.has_goal

        def at_rest(first: Tensor) -> Tensor:
            return self.dynamics.state(
                first[:, : layout.observed], first[:, layout.observed :] if layout.exogenous else None
            )

        return self.recent.move_on(layout, readings, at_rest, WINDOW * is_tracking)


def _steps(name: str, values: ArrayLike, width: int | None) -> Tensor:
    """[steps, width]"""
    given = finite_copy(name, values)
    rows = torch.atleast_2d(given)
    if rows.ndim > 2 or not rows.numel() or rows.shape[1] != (width or rows.shape[1]):
        size = width or "dim"
        raise MetamodelError(f"{name} must be [{size}] for now, or [steps, {size}] from now on, not {[*given.shape]}")
    return rows
