"""From a state to an action. A `Pilot` plays for the learned reward. A `Controller` serves a user's own: it also has
goals, forecasts and limits, and leaves no offset."""

import warnings
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..config import Planner
from ..data.logs import Transitions
from ..errors import MetamodelError
from ..model.dynamics import TaskDynamics
from ..model.predict import resting_action
from ..model.reward import Objective, Outlook
from ..model.task import TaskEstimate
from ..planners.checks import finite_copy
from ..planners.gradient import GradientMPC
from ..planners.limits import LimitWarning
from ..planners.mpc import MPC
from ..planners.policy import Policy
from .context import check_exogenous
from .objective import with_margins
from .recent import Recent
from .trained import TrainedModel

KEPT_GOALS = 64  # the latest distinct ones
WINDOW = 60  # steps, over which a disturbance is estimated
MEMORIES = (30.0, 10.0, 4.0)  # steps, of means of the model's errors: a quick one is also a noisy one
LARGEST = 5.0  # usual changes: one wild reading must not pass for a disturbance
CLEAR = 2.0  # standard errors by which a quicker mean must differ from the slower ones to move the estimate


class Pilot:
    """Acts by a policy, or by a search in the model as it was at the last `plan_in`."""

    goals: Tensor | None = None  # [goals, goal] that it has been given, the latest first
    search: MPC | GradientMPC | None = None  # that made the last decision
    outlook = Outlook()

    def __init__(self, model: TrainedModel, name: Planner, objective: Objective, seed: int) -> None:
        self.name, self.objective, self.recent = name, objective, Recent(model.world.domain.layout)
        self.dynamics = model.dynamics([model.estimator.average_task], objective.reward)
        guide = model.wired(self.dynamics.estimates, model.policy)
        names: list[Planner] = [name, "mpc"] if objective.reward else [name]  # for when no policy suits the reward
        planners = {each: model.planner(each, self.dynamics, guide, seed, objective) for each in names}
        self.searches = {each: x for each, x in planners.items() if isinstance(x, MPC | GradientMPC)}

    def plan_in(self, model: TrainedModel, estimate: TaskEstimate, rows: Transitions) -> None:
        """`rows` are real steps near where it will be."""
        self.dynamics = model.dynamics([estimate], self.objective.reward)

    def look_ahead(self, goal: ArrayLike | None, exogenous: ArrayLike | None) -> None:
        """Takes in the goal and the exogenous inputs of the next decision."""
        check_exogenous(self.dynamics.layout, exogenous)
        if goal is not None and not (self.objective.reward and "goal" in self.objective.reward.extras):
            raise MetamodelError("a goal needs a reward that names it: reward=lambda obs, action, next_obs, goal: ...")

    def decide(self, obs: Tensor, policy: Policy | None) -> Tensor:
        return self._planned(self.recent.move_on(obs, self.at_rest), policy, self.dynamics)

    def at_rest(self, readings: Tensor) -> Tensor:
        layout = self.dynamics.layout
        exogenous = readings[:, layout.observed :] if layout.exogenous else None
        return self.dynamics.state(readings[:, : layout.observed], exogenous)

    def reset(self) -> None:
        self.recent = Recent(self.dynamics.layout)
        for search in self.searches.values():
            search.reset()

    def state(self) -> dict[str, Any]:
        """What `restore` takes."""
        searches = {name: search.state() for name, search in self.searches.items()}
        return {"recent": {name: x for name, x in vars(self.recent).items() if name != "layout"}, "searches": searches}

    def restore(self, state: dict[str, Any]) -> None:
        self.recent = Recent(self.dynamics.layout, **state["recent"])
        for name, own in state["searches"].items():
            self.searches[name].restore(own)

    def _planned(self, state: Tensor, policy: Policy | None, dynamics: TaskDynamics) -> Tensor:
        if policy and self.name == "policy":
            return policy.decide(state)
        self.search = search = self.searches[self.name if policy or self.name == "gradient" else "mpc"]
        search.dynamics, search.limits = dynamics, self.objective.limits
        if isinstance(search, MPC) and search.guide:
            search.guide = policy
        return search.decide(state)


class Controller(Pilot):
    has_warned = False

    def plan_in(self, model: TrainedModel, estimate: TaskEstimate, rows: Transitions) -> None:
        super().plan_in(model, estimate, rows)
        if limits := self.objective.limits:
            limits = with_margins(limits, model.dynamics([estimate]), rows if rows.size else model.memory.data)
            self.objective = self.objective._replace(limits=limits)

    def look_ahead(self, goal: ArrayLike | None, exogenous: ArrayLike | None) -> None:
        super().look_ahead(goal, exogenous)
        reward, layout, device = self.objective.reward, self.dynamics.layout, self.dynamics.device
        forecast = None if exogenous is None else _steps("exogenous", exogenous, layout.exogenous).to(device)
        if goal is None and self.objective.has_goal:
            raise MetamodelError("the reward names a goal, so `act` needs one: pass goal=")
        if goal is None or reward is None:
            self.outlook = Outlook(None, forecast)
            return
        preview = _steps("goal", goal, None if self.goals is None else self.goals.shape[1]).to(device)
        if self.goals is None:
            reward.check(preview[0])
        others = preview[:0] if self.goals is None else self.goals[(self.goals != preview[0]).any(1)]
        self.goals, self.outlook = torch.cat([preview[:1], others])[:KEPT_GOALS], Outlook(preview[:, None], forecast)

    def decide(self, obs: Tensor, policy: Policy | None) -> Tensor:
        recent, outlook, self.search = self.recent, self.outlook, None
        readings = obs if outlook.exogenous is None else torch.cat([obs, outlook.exogenous[0].expand(len(obs), -1)], 1)
        is_tracking = self.name == "gradient" or self.objective.has_goal
        state = recent.move_on(readings, self.at_rest, WINDOW * is_tracking)
        last_action = (resting_action(self.dynamics.ensemble, readings) if recent.action is None else recent.action)[
            :, None
        ]
        lasting = None if recent.trail is None else disturbance(self.dynamics, recent.trail)
        dynamics = self.dynamics.facing(outlook._replace(last_action=last_action, disturbance=lasting))
        policy = policy.aiming(outlook.goal[0]) if policy and outlook.goal is not None else policy
        action = self._planned(state, policy, dynamics)
        if self.search and not (self.search.holds_limits or self.has_warned):
            warnings.warn("no plan holds the limits, so the agent oversteps them as little as it can", LimitWarning, 5)
            self.has_warned = True
        return action

    def reset(self) -> None:
        super().reset()
        self.has_warned = False

    def state(self) -> dict[str, Any]:
        limits = self.objective.limits
        caution = limits and {"margins": limits.margins, "reserve": limits.reserve}
        return super().state() | {"goals": self.goals, "exogenous": self.outlook.exogenous, "caution": caution}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.goals, self.outlook = state["goals"], Outlook(None, state["exogenous"])
        if limits := self.objective.limits:
            self.objective = self.objective._replace(limits=limits._replace(**state["caution"]))
        if self.goals is not None and self.objective.reward:
            self.objective.reward.check(self.goals[0])


def disturbance(dynamics: TaskDynamics, trail: Tensor) -> Tensor:
    """[observed] in the observation's units, from the latest transitions [steps, state + action + next state].

    Offset-free control (Pannocchia and Rawlings, 2003): the model's recent error is taken to last, and is added to
    every step of a plan. At rest, the model then predicts rest, whatever pushes the system and whatever it has wrong.
    """
    obs, action, next_obs = trail.split([dynamics.obs_size, dynamics.action_size, dynamics.obs_size], dim=1)
    domain, expected = dynamics.world.domain, dynamics.ensemble.step(obs[None, None], action[None, None]).next_obs
    largest, ages = LARGEST * domain.change.std, torch.arange(len(trail) - 1, -1, -1, device=trail.device)
    errors = domain.observed(next_obs - expected.mean(0)[0]).clamp(-largest, largest)
    noise = errors.diff(dim=0).abs().median(0).values if len(trail) > 3 else errors.abs().amax(0)
    slowest, *quicker = ((-ages / memory).softmax(0) for memory in MEMORIES)
    estimate = slowest @ errors * min(1.0, len(trail) / MEMORIES[0])
    for weights in quicker:
        gap = weights @ errors - estimate
        estimate = estimate + gap.sign() * (gap.abs() - CLEAR * noise * weights.norm()).relu()
    return estimate


def _steps(name: str, values: ArrayLike, width: int | None) -> Tensor:
    """[steps, width]"""
    given = finite_copy(name, values)
    rows = torch.atleast_2d(given)
    if rows.ndim > 2 or not rows.numel() or rows.shape[1] != (width or rows.shape[1]):
        size = width or "dim"
        raise MetamodelError(f"{name} must be [{size}] for now, or [steps, {size}] from now on, not {[*given.shape]}")
    return rows
