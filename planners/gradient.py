"""Model-predictive control of smooth systems, by sequential quadratic programming.

A decision rolls the last plan out once, beside a nudge of each of its moves, which makes the path a linear function of
the plan (the real-time iteration of Diehl et al., 2002). On that cheap path it takes a few Newton steps on the return.
Each is a quadratic programme, with the actions' bounds and the limits as its constraints.
"""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor
from torch.nn import functional as F
from torch.quasirandom import SobolEngine

from .dynamics import EnsembleDynamics
from .limits import Limits
from .networks import in_float32
from .policy import Agent
from .settings import GradientSettings

# In half ranges of an action: for the model's slopes, and for the reward's, which rounds off its kinks.
NUDGE, STRIDE = 0.05, 0.25
FLATTEST = 0.02  # of the steepest slope: the least curvature, which bounds a step where the reward is linear
LEAST_STIFFNESS = 2.0  # in slopes: what the cost of changes goes by where the reward has little curvature
STEP_LENGTHS = (1.0, 0.6, 0.3, 0.1, 0.03, 0.0)
SCATTER, REACHES = 32, (1, 4, 16)
LINEARISATIONS, FAR = 3, 0.4  # at most, in a decision; and the change of plan, in half ranges, that calls for another
LIMIT_PRICE, BOUND_PRICE = 1e4, 1e8  # of a squared overstep, beside the reward's curvature
MARGIN_PRICE = 100.0  # the same of a margin, in the change of plan that would undo it
FIRM = 0.5  # of a margin is held like the limit itself


class SmoothDynamics(EnsembleDynamics, Protocol):
    def earned(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        """[steps, tasks, rows] the rewards along paths [steps, tasks, rows, dim] that begin now."""


class Linearised(NamedTuple):
    """Paths round that of the plan `centre`."""

    centre: Tensor  # [tasks, moves * action]
    path: Tensor  # [steps + 1, tasks, 1, obs] from the present state on
    slopes: Tensor  # [steps + 1, tasks, moves * action, obs]
    alive: Tensor  # [steps, tasks, 1]

    def paths(self, plans: Tensor) -> Tensor:
        return self.path + (plans - self.centre[:, None]) @ self.slopes


class GradientMPC(Agent):
    """A plan is some `moves`, each an action in [-1, 1] that is held for a stretch of steps."""

    def __init__(
        self,
        dynamics: SmoothDynamics,
        low: Tensor,
        high: Tensor,
        settings: GradientSettings,
        limits: Limits | None = None,
    ) -> None:
        self.dynamics, self.settings, self.limits, self.device = dynamics, settings, limits, low.device
        self.middle, self.half_range = (high + low) / 2, (high - low) / 2
        moves = min(settings.moves, settings.horizon)
        # The first stretches are single steps, and the rest grow geometrically.
        starts = torch.arange(moves) + ((settings.horizon - moves + 1) ** (torch.arange(moves) / moves)).long() - 1
        self.move_at = (torch.bucketize(torch.arange(settings.horizon), starts, right=True) - 1).to(self.device)
        self.next_moves = self.move_at[(starts + 1).clamp(max=settings.horizon - 1)]
        self.identity = torch.eye(moves * len(low), device=self.device)
        self.changes = (self.identity - self.identity.roll(len(low), 0).tril()).double()  # from each move to the next
        # For rewards with no slope, such as a band: plans that hold one action, and then perhaps another.
        first, second = (2 * SobolEngine(2 * len(low)).draw(SCATTER).double() - 1)[:, None].chunk(2, dim=-1)
        switches = torch.arange(moves)[:, None] > torch.arange(SCATTER)[:, None, None] % (moves + 1)
        self.scatter = second.where(switches, first).flatten(1).to(self.device)
        self.plan: Tensor | None = None

    def reset(self) -> None:
        self.plan = None

    def state(self) -> dict[str, Tensor]:
        return {} if self.plan is None else {"plan": self.plan}

    def restore(self, state: dict[str, Tensor]) -> None:
        self.plan = state.get("plan")

    @in_float32()
    def decide(self, obs: Tensor) -> Tensor:
        actions = len(self.middle)
        if self.plan is None or len(self.plan) != len(obs):
            plan, last = obs.new_zeros(len(obs), len(self.identity)), None
        else:
            plan, last = self.plan.view(len(obs), -1, actions)[:, self.next_moves].flatten(1), self.plan[:, :actions]
        for _ in range(LINEARISATIONS):
            model = self._linearised(obs, plan)
            for _ in range(self.settings.iterations):
                before, plan = plan, self._improved(model, plan, last)
                if (plan - before).abs().max() < NUDGE:
                    break
            if (plan - model.centre).square().mean().sqrt() < FAR:
                break
        if self.limits:
            self.holds_limits = bool((self.limits.beyond(model.paths(plan[:, None])[1:]) <= 0).all())
        self.plan = plan
        return self._actions(plan)[0]

    def _actions(self, plans: Tensor) -> Tensor:
        """[..., moves * action] -> [steps, ..., action]"""
        moves = plans.unflatten(-1, (-1, len(self.middle))).movedim(-2, 0)
        return torch.addcmul(self.middle, moves, self.half_range)[self.move_at]

    def _linearised(self, obs: Tensor, plan: Tensor) -> Linearised:
        nudges = torch.where(plan > 0, -NUDGE, NUDGE)  # towards the middle, where a model has seen more
        actions = self._actions(torch.cat([plan[:, None], plan[:, None] + nudges.diag_embed()], dim=1))
        starts = obs[:, None].expand(*actions.shape[1:3], -1)
        rolled = self.dynamics.roll_out(starts, lambda step, _: actions[step], len(actions))
        paths, ended = torch.cat([starts[None], rolled.next_obs]), rolled.terminated[:, :, :1].long()
        slopes = (paths[:, :, 1:] - paths[:, :, :1]) / nudges[..., None]
        return Linearised(plan, paths[:, :, :1], slopes, ended.cumsum(0) - ended == 0)

    def _returns(self, model: Linearised, plans: Tensor) -> Tensor:
        """[tasks, plans] of plans [tasks, plans, moves * action]."""
        paths = model.paths(plans)
        return (self.dynamics.earned(paths[:-1], self._actions(plans), paths[1:]) * model.alive).double().sum(0)

    def _improved(self, model: Linearised, plan: Tensor, last: Tensor | None) -> Tensor:
        """By one Newton step, as far as it pays, unless one of the `scatter` does better. `last` is the move before."""
        slope, curvature = self._derivatives(model, plan)
        strengths, axes = torch.linalg.eigh(curvature)
        steepest = slope.abs().amax(-1, keepdim=True)
        scale = torch.maximum(strengths[:, -1:], steepest) + 1e-30
        curvature = (axes * strengths.maximum(FLATTEST * steepest + 1e-6 * scale)[:, None]) @ axes.mT

        # Changes of action cost a little.
        actions, start = len(self.middle), plan.double()[:, None]
        changes = self.changes[0 if last is not None else actions :]
        before = 0 if last is None else F.pad(last, (0, len(changes) - actions)).double()[:, None]
        stiffness = torch.maximum(curvature.diagonal(dim1=1, dim2=2), LEAST_STIFFNESS * slope.abs())
        steadiness = self.settings.steadiness * stiffness[:, :actions].mean(1, keepdim=True)
        steadiness /= (1 - self.limits.reserve) ** 2 if self.limits else 1  # an unsure model's gain may be far off
        slope = slope - steadiness * ((start @ changes.T - before) @ changes)[:, 0]
        curvature = curvature + steadiness[..., None] * (changes.T @ changes)

        rows, room, prices = self._constraints(model, plan)
        programmes = zip(curvature / scale[..., None], slope / scale, rows, room, strict=True)
        step = torch.stack([_solve(*each, prices) for each in programmes])
        tried = (start + step[:, None] * step.new_tensor(STEP_LENGTHS)[:, None]).clamp(-1, 1)
        tried = torch.cat([tried, self.scatter.expand(len(plan), -1, -1)], dim=1)
        for reach in REACHES:  # where no plan earns more than another, the one that would if it went further leads
            returns = self._returns(model, (start + reach * (tried - start)).to(plan))
            if (gaps := returns.std(1, keepdim=True)).all():
                break
        overstep = (prices * ((tried - start) @ rows.mT - room[:, None]).relu().square()).sum(-1)
        cost = scale.maximum(FLATTEST * gaps) * overstep + steadiness * (tried @ changes.T - before).square().sum(-1)
        return tried.take_along_dim((returns - cost / 2).argmax(1)[:, None, None], 1)[:, 0].to(plan)

    def _derivatives(self, model: Linearised, plan: Tensor) -> tuple[Tensor, Tensor]:
        """The return's slope, and its negative Hessian. Differences across a stride give a kink a curvature, too."""
        nudges = STRIDE * torch.cat([self.identity, -self.identity])
        with torch.inference_mode(False), torch.enable_grad():
            plans = (plan[:, None] + nudges).clone().requires_grad_()
            returns = self._returns(Linearised(*(part.clone() for part in model)), plans)
            slopes = torch.autograd.grad(returns.sum(), plans)[0].double() if returns.requires_grad else None
        if slopes is None:  # as for a reward that is written in NumPy
            nearby = self._returns(model, (plans[:, :, None] + nudges).flatten(1, 2))
            slopes = _central_difference(nearby.unflatten(1, (len(nudges), -1)), 2)
        hessian = _central_difference(slopes, 1)
        return _central_difference(returns.detach(), 1), -(hessian + hessian.mT) / 2

    def _constraints(self, model: Linearised, plan: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """rows @ step <= room, with the price of overstepping each."""
        rows = torch.cat([self.identity, -self.identity]).expand(len(plan), -1, -1)
        room = torch.cat([1 - plan, 1 + plan], dim=1)
        prices = torch.full_like(room[0], BOUND_PRICE)
        if limits := self.limits:
            slopes = (model.slopes[1:, ..., limits.columns] * limits.signs / limits.scales).permute(1, 0, 3, 2)
            start, path = model.path[0, :, 0], model.paths(plan[:, None])[1:, :, 0]
            # A margin is there to be eaten into. To win it back at once, through dead time, makes the actions chatter.
            reach = slopes.square().sum(-1).amax((0, 1))
            gentle = (MARGIN_PRICE / reach).clamp(max=LIMIT_PRICE).repeat(len(path))
            for share, price in ((1, gentle), (FIRM, torch.full_like(gentle, LIMIT_PRICE))):
                overstep = limits._replace(margins=share * limits.margins).overstep(start, path)
                rows = torch.cat([rows, slopes.flatten(1, 2)], dim=1)
                room = torch.cat([room, -overstep.transpose(0, 1).flatten(1)], dim=1)
                prices = torch.cat([prices, price])
        return rows.double(), room.double(), prices.double()


def _central_difference(values: Tensor, axis: int) -> Tensor:
    up, down = values.chunk(2, axis)
    return (up - down) / (2 * STRIDE)


def _solve(curvature: Tensor, slope: Tensor, rows: Tensor, room: Tensor, prices: Tensor) -> Tensor:
    """The x that minimises x' curvature x / 2 - slope' x + prices' max(0, rows x - room)^2 / 2, through its dual."""
    hessian, gradient, a, b, price = (x.numpy(force=True) for x in (curvature, slope, rows, room, prices))
    root = np.linalg.inv(np.linalg.cholesky(hessian))
    matrix = np.vstack([root @ a.T, np.diag(price**-0.5)])
    try:
        multipliers = nnls(matrix, np.concatenate([root @ gradient, -b * price**0.5]), maxiter=20 * len(b))[0]
    except (RuntimeError, ValueError):  # it did not converge: the plan stands, unless one of the scatter does better
        return torch.zeros_like(slope)
    return torch.from_numpy(root.T @ (root @ (gradient - a.T @ multipliers))).to(slope)
