"""Linear models of a step, which a learned model has to beat to be worth having."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..data.logs import Logs, Transitions
from ..model.domain import Domain

STRENGTHS = [10.0**power for power in range(-3, 6)]
FOLDS = 4
NOISES = [10.0**power for power in range(-4, 2)]  # variances of a standardised change, under the fleet's prior
UNLIKE = 0.05  # of the fleet's mean variance: a new task may differ in ways that no training task does


@dataclass(frozen=True)
class LinearModel:
    """s' - s = W (s, a, 1), all standardised, on the entries of the state that it `sees`."""

    domain: Domain
    sees: Tensor  # [obs + action + 1]
    weights: Tensor  # [obs + action + 1, observed]

    @staticmethod
    def of(domain: Domain, rows: Transitions, with_past: bool = False) -> "LinearModel":
        places = torch.arange(domain.obs_size + domain.action_size + 1)
        sees = (places < domain.layout.present) | (places >= domain.obs_size) | with_past
        x, change = LinearModel(domain, sees, sees)._regression(rows)
        return LinearModel(domain, sees, _ridge(x, change, STRENGTHS[0] * torch.eye(len(sees))))

    def refitted(self, context: Transitions, priors: list[Tensor] | None = None) -> "LinearModel":
        """Plus a fit to its errors on `context`, under the precision that best predicts held-out stretches of that."""
        if context.size < FOLDS:
            return self
        x, change = self._regression(context)
        y, fold = change - x @ self.weights, torch.arange(context.size) * FOLDS // context.size

        def held_out_error(prior: Tensor) -> float:
            folds = (fold == each for each in range(FOLDS))
            return sum((y[out] - x[out] @ _ridge(x[~out], y[~out], prior)).square().sum().item() for out in folds)

        priors = priors or [strength * torch.eye(len(self.sees)) for strength in STRENGTHS]
        return replace(self, weights=self.weights + _ridge(x, y, min(priors, key=held_out_error)))

    def rollout(self, states: Tensor, actions: Tensor) -> Tensor:
        """[starts, steps, observed] from the first of states [starts, steps, obs], given all their exogenous inputs."""
        layout, path = self.domain.layout, [states[:, 0]]
        following = states[..., layout.observed : layout.present].roll(-1, 1)
        for action, exogenous in zip(actions.unbind(1), following.unbind(1), strict=True):
            change = (self._features(path[-1], action) @ self.weights).clamp(-1e6, 1e6)  # it may be unstable
            path.append(self.domain.advance(path[-1], action, change.float(), exogenous))
        return self.domain.observed(torch.stack(path[1:], dim=1))

    def _features(self, obs: Tensor, action: Tensor) -> Tensor:
        parts = self.domain.obs(obs), self.domain.action(action), obs.new_ones(len(obs), 1)
        return torch.cat(parts, dim=-1).double() * self.sees

    def _regression(self, rows: Transitions) -> tuple[Tensor, Tensor]:
        return self._features(rows.obs, rows.action), self.domain.target(rows.next_obs - rows.obs).double()


@dataclass(frozen=True)
class Baselines:
    linear: LinearModel
    arx: LinearModel
    """Of the whole state. The spread of the training tasks' own such models is its prior in a new task."""
    fleet_precision: Tensor

    @staticmethod
    def of(domain: Domain, logs: Logs) -> "Baselines":
        arx = LinearModel.of(domain, logs.data, with_past=True)
        identity = torch.eye(len(arx.sees)).double()
        own = torch.cat([arx.refitted(task, [identity]).weights - arx.weights for task in logs.tasks()], dim=1)
        covariance = own @ own.T / own.shape[1]
        covariance += (UNLIKE * covariance.diagonal().mean() + 1e-6) * identity
        return Baselines(LinearModel.of(domain, logs.data), arx, torch.linalg.inv(covariance))

    def predictions(self, context: Transitions, states: Tensor, actions: Tensor) -> dict[str, Tensor]:
        """[starts, steps, observed] by each."""
        priors = [noise * self.fleet_precision for noise in NOISES]
        models = {"linear": self.linear, "linear_ridge": self.linear.refitted(context)}
        models["arx"] = self.arx.refitted(context, priors)
        still = self.linear.domain.observed(states[:, :1]).expand(-1, actions.shape[1], -1)
        return {"no_change": still} | {name: model.rollout(states, actions) for name, model in models.items()}


def _ridge(x: Tensor, y: Tensor, precision: Tensor) -> Tensor:
    return torch.linalg.solve(x.T @ x + precision, x.T @ y)
