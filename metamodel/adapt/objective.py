"""From what a user asks of an agent to its objective, and to the planner that suits it."""

import reprlib
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from math import inf
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..config import Planner
from ..data.logs import Logs, Transitions
from ..errors import MetamodelError
from ..model.dynamics import TaskDynamics
from ..model.linear import LinearModel, unexcited
from ..model.reward import Objective, OwnReward, Reward
from ..model.task import TaskEstimate
from ..planners.limits import Limits
from .trained import TrainedModel

Ranges = Mapping[str | int, Sequence[float | None]]

STARTS, STEPS = 24, 20  # of the logged stretches on which smoothness is measured, and margins
ROUGH = 0.55  # the share of the response to a change of plan that is not in proportion to it
WIDEST = 0.5  # of a column's spread: after a short context, bands can be so wide as to drive a plant far off
LEVEL, MARGIN = 0.9, 2.3  # a margin is so many half widths of the band of that level: about 3.8 standard deviations
BOLDEST, SHYEST = 0.85, 0.1  # shares of the room that is left to a limit, which a plan may use
DOUBTFUL, FEW_ROWS = 0.5, 25  # that share halves with a margin of so much of a command's reach, or with so few rows
FINE_NOISE = 0.05  # on a policy's actions while it learns to hold a set point
ASCENTS = 60  # towards a goal in hindsight


def objective_of(model: TrainedModel, reward: Reward | None, ranges: Ranges | None) -> Objective:
    domain = model.world.domain
    if reward is None and not domain.has_rewards:
        raise MetamodelError(
            "this model's logs had no rewards, so say what to aim for: reward=lambda obs, action, next_obs: ..."
        )
    own = None if reward is None else OwnReward(reward, domain.layout, model.memory.data)
    if not isinstance(ranges, Mapping | None):
        raise MetamodelError(f"limits must be a dict such as {{'temperature': (None, 60)}}, not {ranges!r}")
    limits, asked, bounds = [], [], torch.stack([domain.action_low, domain.action_high])
    for name, given in (ranges or {}).items():
        place, ends = _place(model, name), _ends(name, given)
        asked.append((name if isinstance(name, str) else place, ends))
        for side, (sign, value) in enumerate(zip((-1, 1), ends, strict=True)):
            if value is not None and place < domain.layout.observed:
                limits.append((place, sign, value))
            elif value is not None:
                bounds[side, place - domain.layout.observed] = value
    if (bounds[0] > bounds[1]).any():
        raise MetamodelError(
            f"limits leave no actions: the least are {bounds[0].tolist()}, the most {bounds[1].tolist()}"
        )
    objective = Objective(own, None, (bounds[0], bounds[1]), tuple(asked))
    if not limits:
        return objective
    columns, signs, values = (torch.tensor(part, device=model.device) for part in zip(*limits, strict=True))
    scales = domain.change.std[columns]
    return objective._replace(limits=Limits(columns, signs, values, scales, 0 * scales[None]))


def check_commands_known(model: TrainedModel, context: Transitions) -> None:
    """Refuses to control by a command whose effect neither the logs nor the context show."""
    domain = model.world.domain
    unknown = model.linear.unknown_commands(domain)
    if unknown and context.size:
        unknown = sorted({*unknown} & {*LinearModel.of(domain, Logs.of([context])).unknown_commands(domain)})
    if unknown:
        raise MetamodelError(unexcited(unknown, model.config.columns.action, domain.layout.history))


def default_planner(model: TrainedModel, estimate: TaskEstimate, objective: Objective) -> Planner:
    """The one that validation chose was for the learned reward, with no limits."""
    if objective.is_plain:
        return model.default_planner
    is_smooth = not model.world.domain.can_end and roughness(model.dynamics([estimate]), model.memory.data) < ROUGH
    return "gradient" if is_smooth else "guided"


def for_set_points(model: TrainedModel) -> TrainedModel:
    """They are held best on a short view, with little noise. The critic and `guided` both go by these settings."""
    settings = model.config.imagination
    horizon = max(settings.horizon, 2 * model.world.domain.layout.history)
    settings = replace(settings, horizon=horizon, discount=1 - 2 / (horizon + 2), noise=FINE_NOISE)
    return replace(model, config=replace(model.config, imagination=settings))


def likely_goals(reward: OwnReward, given: Tensor) -> Tensor:
    """Those that were `given`, and in hindsight (Andrychowicz et al., 2017) those for which logged steps would have
    earned most. A goal that no step can satisfy, such as a weight, has no such best value, and adds none."""
    rows = reward.rows
    goals = given[0].expand(*rows.reward.shape, -1).clone()
    stride = 0.1 * (given.abs().amax(0) + given.std(0, correction=0) + 1e-3).expand_as(goals).clone()
    first_stride = stride.clone()

    def earned(goals: Tensor) -> Tensor:
        return reward(rows.obs, rows.action, rows.next_obs, goals, rows.action)

    for _ in range(ASCENTS):  # by each entry in turn, with a stride that grows while it pays and shrinks when not
        for entry, axis in enumerate(torch.eye(goals.shape[-1]).to(goals)):
            tried = goals + axis * stride
            pays = earned(tried) > earned(goals)
            goals = tried.where(pays[..., None], goals)
            stride[..., entry] *= torch.where(pays, 1.2, -0.5)
    settled = (stride.abs() < 0.1 * first_stride).all(-1)
    return torch.cat([given, goals[settled]])


def with_margins(limits: Limits, dynamics: TaskDynamics, rows: Transitions) -> Limits:
    """From the model's own bands round `rows`. A margin stops growing at the step by which a command can undo as much:
    whatever goes wrong later is seen in time to be answered. The less it knows, the more room it keeps in reserve."""
    some = rows.rows(torch.linspace(0, rows.size - 1, 2, device=dynamics.device).long())
    low, high = dynamics.action_low, dynamics.action_high
    actions = some.action[:, None].expand(-1, STEPS, -1)
    path = dynamics.rollout(some.obs, actions, LEVEL)
    margins = MARGIN * ((path.high - path.low) / 2).mean(0)[:, limits.columns].cummax(0).values

    pushes = torch.cat([(high - low).diag(), (low - high).diag()])
    pushed = (some.action[-1] + pushes).clamp(low, high)
    paths = dynamics.roll_out(some.obs[-1].expand(len(pushed), -1), lambda *_: pushed, STEPS).next_obs
    reach = (paths.amax(1) - paths.amin(1))[:, limits.columns] / 2
    answered = (reach < margins).cumprod(0).sum(0, keepdim=True).clamp(max=STEPS - 1)
    widest = margins[0].maximum(WIDEST * dynamics.world.domain.obs.std[limits.columns])
    unknown = FEW_ROWS / (1 + dynamics.estimates[0].rows) * (dynamics.world.structure.dynamics != "shared")
    doubt = (margins[-1] / (DOUBTFUL * reach[-1] + 1e-12)).max().item()
    used = max(SHYEST, BOLDEST / (1 + doubt**2 + unknown**4))
    margins = margins.minimum(margins.gather(0, answered)).minimum(widest)
    return limits._replace(margins=margins / limits.scales, reserve=1 - used)


def roughness(dynamics: TaskDynamics, logged: Transitions) -> float:
    """How far opposite commands fail to have opposite effects. Contacts make it large, and so does swinging over."""
    domain = dynamics.world.domain
    starts = logged.obs[torch.linspace(0, logged.size - 1, STARTS).long()].expand(3, -1, -1)
    unit = torch.randn(STARTS, domain.action_size, generator=torch.Generator().manual_seed(0)).sign().to(starts)
    actions = domain.action.restore(0.8 * torch.stack([unit, 0 * unit, -unit]))
    paths = domain.observed(dynamics.roll_out(starts, lambda *_: actions, STEPS).next_obs / domain.obs.std)
    up, middle, down = paths.unbind(1)
    return ((up + down - 2 * middle).norm() / ((up - down).norm() + 1e-12)).item()


def _place(model: TrainedModel, name: object) -> int:
    """Among the observation's columns and then the actions."""
    layout, columns = model.world.domain.layout, model.config.columns
    names = [*(model.obs_names or (f"obs[{index}]" for index in range(layout.observed)))]
    names += columns.action or [f"action[{index}]" for index in range(layout.action)]
    if isinstance(name, Integral) and not isinstance(name, bool) and -layout.observed <= int(name) < layout.observed:
        return int(name) % layout.observed
    for spelling in (str, lambda text: str(text).strip().casefold()):
        if len(found := [place for place, each in enumerate(names) if spelling(each) == spelling(name)]) == 1:
            return found[0]
    cause = "is exogenous, so no command can hold it" if name in columns.exogenous else "is not a column"
    raise MetamodelError(
        f"limits names {name!r}, which {cause}; choose from {', '.join(map(repr, names))}, "
        f"or an observation's index up to {layout.observed - 1}"
    )


def _ends(name: object, given: Any) -> tuple[float | None, float | None]:
    is_pair = np.iterable(given) and not isinstance(given, Mapping | Set) and len(given := tuple(given)) == 2
    if is_pair and all(isinstance(end, Real | None) for end in given):
        low, high = (float(unset if end is None else end) for end, unset in zip(given, (-inf, inf), strict=True))
        if low <= high and low < inf and high > -inf:
            return None if low == -inf else low, None if high == inf else high
    raise MetamodelError(
        f"the limits of {name!r} must be (low, high), each one number or None, not {reprlib.repr(given)}"
    )
