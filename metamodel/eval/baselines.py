"""Linear models of a step, which a learned model has to beat to be worth having."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..data.logs import Transitions
from ..model.domain import Domain

STRENGTHS = [10.0**power for power in range(-3, 6)]
FOLDS = 4


@dataclass(frozen=True)
class LinearModel:
    """s' - s = W (s, a, 1), all standardised."""

    domain: Domain
    weights: Tensor  # [obs + action + 1, obs]

    @staticmethod
    def of(domain: Domain, rows: Transitions) -> "LinearModel":
        return LinearModel(domain, _ridge(*_regression(domain, rows), STRENGTHS[0]))

    def refitted(self, context: Transitions) -> "LinearModel":
        """Plus a ridge fit to its errors on `context`, as strong as best predicts held-out stretches of that."""
        if context.size < FOLDS:
            return self
        x, change = _regression(self.domain, context)
        y, fold = change - x @ self.weights, torch.arange(context.size) * FOLDS // context.size

        def held_out_error(strength: float) -> float:
            folds = (fold == each for each in range(FOLDS))
            return sum((y[out] - x[out] @ _ridge(x[~out], y[~out], strength)).square().sum().item() for out in folds)

        return replace(self, weights=self.weights + _ridge(x, y, min(STRENGTHS, key=held_out_error)))

    def rollout(self, obs: Tensor, actions: Tensor) -> Tensor:
        """[starts, obs] and [starts, steps, action] -> [starts, steps, obs]"""
        path = [obs]
        for action in actions.unbind(1):
            change = _features(self.domain, path[-1], action) @ self.weights
            path.append(self.domain.advance(path[-1], change.float()))
        return torch.stack(path[1:], dim=1)


def _features(domain: Domain, obs: Tensor, action: Tensor) -> Tensor:
    return torch.cat([domain.obs(obs), domain.action(action), obs.new_ones(len(obs), 1)], dim=-1).double()


def _regression(domain: Domain, rows: Transitions) -> tuple[Tensor, Tensor]:
    return _features(domain, rows.obs, rows.action), domain.change(rows.next_obs - rows.obs).double()


def _ridge(x: Tensor, y: Tensor, strength: float) -> Tensor:
    return torch.linalg.solve(x.T @ x + strength * torch.eye(x.shape[1]), x.T @ y)
