"""MACAW: MAML over value regression and advantage-weighted regression.

    inner:  phi' = phi - rates * grad (V(s) - R)^2
            theta' = theta - rates * grad [AWR(theta, phi') + 0.01 (A(s, a) - (R - V'(s)))^2]
    outer:  (V'(s) - R)^2 + AWR(theta', phi'), on other rows of the task

Each layer's weights are generated from a latent vector. The latents are what the inner step moves.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.func import grad, vmap

from ..config import Config
from ..data.logs import Logs, Transitions
from ..data.sampler import PolicySampler, Sampler, sums_to_go
from ..model.domain import Domain
from ..model.world import Encoder
from ..planners.networks import Scaler
from ..planners.policy import Agent
from .backbone import Backbone, Loss

ADVANTAGE_WEIGHT = 0.01
MAX_WEIGHT = 20.0


class Rows(NamedTuple):
    """Standardised."""

    obs: Tensor  # [..., rows, obs]
    action: Tensor  # [..., rows, action]
    value: Tensor  # [..., rows] the Monte Carlo return


class Generated(nn.Module):
    """Linear layers, whose weights are a linear function of latents [layers, latent]."""

    def __init__(self, shapes: list[tuple[int, int]], latent: int, rate: float, generator: torch.Generator) -> None:
        super().__init__()
        self.shapes = shapes
        self.latents = nn.Parameter(torch.randn(len(shapes), latent, generator=generator) / latent**0.5)
        self.log_rates = nn.Parameter(torch.full((len(shapes), 1), rate).log())
        self.maps = nn.ParameterList(
            torch.randn(latent, (inputs + 1) * outputs, generator=generator) / inputs**0.5 for inputs, outputs in shapes
        )

    def layer(self, latents: Tensor, index: int, x: Tensor) -> Tensor:
        weights = (latents[index] @ self.maps[index]).view(-1, self.shapes[index][1])
        return x @ weights[:-1] + weights[-1]

    def features(self, latents: Tensor, x: Tensor) -> Tensor:
        return self.layer(latents, 1, self.layer(latents, 0, x).relu()).relu()


class Macaw(Backbone):
    def __init__(self, config: Config, domain: Domain, encoder: Encoder | None, generator: torch.Generator) -> None:
        super().__init__(config, domain, encoder, generator)
        self.settings, width = config.macaw, config.macaw.width
        body, sizes = list(pairwise([domain.obs_size, width, width])), (self.settings.latent, self.settings.inner_rate)
        self.critic = Generated([*body, (width, 1)], *sizes, generator)
        heads = [(width, domain.action_size), (width + domain.action_size, width // 4 + 1), (width // 4 + 1, 1)]
        self.actor = Generated([*body, *heads], *sizes, generator)
        self.value_scaler = Scaler(1)

    def value(self, latents: Tensor, obs: Tensor) -> Tensor:
        return self.critic.layer(latents, 2, self.critic.features(latents, obs))[..., 0]

    def action(self, latents: Tensor, obs: Tensor) -> Tensor:
        return self.actor.layer(latents, 2, self.actor.features(latents, obs)).tanh()

    def value_loss(self, latents: Tensor, rows: Rows) -> Tensor:
        return (self.value(latents, rows.obs) - rows.value).square().mean()

    def inner_policy_loss(self, latents: Tensor, rows: Rows, advantage: Tensor) -> Tensor:
        features, layer = self.actor.features(latents, rows.obs), self.actor.layer
        predicted = layer(latents, 4, layer(latents, 3, torch.cat([features, rows.action], dim=-1)).relu())[..., 0]
        regression = awr_loss(layer(latents, 2, features).tanh(), rows.action, advantage, self.settings.temperature)
        return regression + ADVANTAGE_WEIGHT * (predicted - advantage).square().mean()

    def adapt(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """The critic's and the actor's latents after one step on one task's rows."""
        critic = self.critic.latents - self.critic.log_rates.exp() * grad(self.value_loss)(self.critic.latents, rows)
        advantage = (rows.value - self.value(critic, rows.obs)).detach()
        slope = grad(self.inner_policy_loss)(self.actor.latents, rows, advantage)
        return critic, self.actor.latents - self.actor.log_rates.exp() * slope

    def outer_loss(self, inner: Rows, outer: Rows) -> Tensor:
        critic, actor = self.adapt(inner)
        advantage = outer.value - self.value(critic, outer.obs)
        regression = awr_loss(
            self.action(actor, outer.obs), outer.action, advantage.detach(), self.settings.temperature
        )
        return advantage.square().mean() + regression

    def loss_on(self, logs: Logs) -> Loss:
        config, data, values = self.config, logs.data, self._returns(logs)
        contexts, sampler = Sampler(logs, config.model.held_out), PolicySampler(logs, config.policy.best_share)
        self.value_scaler.fit(values[:, None])

        def loss(generator: torch.Generator) -> Tensor:
            tasks, count = contexts.tasks(self.settings.tasks_per_batch, generator), self.settings.rows_per_task
            drawn = contexts.train.draw(tasks, 1, count, generator), sampler.draw(tasks, -(-count // 2), generator)
            return vmap(self.outer_loss)(*(self._rows(data.rows(rows), values[rows]) for rows in drawn)).mean()

        return loss

    def encode(self, context: Transitions) -> Tensor:
        """The step that the actor's latents take."""
        return (self._adapted(context) - self.actor.latents)[:3].flatten()

    def average_task(self) -> Tensor:
        return torch.zeros_like(self.actor.latents[:3]).flatten()

    def agent(self, contexts: Sequence[Transitions]) -> Agent:
        return MacawAgent(self, torch.stack([self._adapted(context) for context in contexts]))

    def _adapted(self, context: Transitions) -> Tensor:
        if not context.size:
            return self.actor.latents
        truncated = context.truncated.clone()
        truncated[-1] = True
        logs = Logs.of([context._replace(truncated=truncated)])
        return self.adapt(self._rows(context, self._returns(logs)))[1]

    def _rows(self, rows: Transitions, values: Tensor) -> Rows:
        return Rows(
            self.domain.obs.clipped(rows.obs), self.domain.action(rows.action), self.value_scaler.clipped(values)
        )

    def _returns(self, logs: Logs) -> Tensor:
        """Discounted. An episode that was cut short is taken to go on as well as it went."""
        (starts, lengths), discount, reward = logs.episodes, self.config.policy.learner.discount, logs.data.reward
        total, weight = (sums_to_go(x, lengths, discount) for x in (reward, torch.ones_like(reward)))
        ended = logs.data.terminated[starts + lengths - 1].repeat_interleave(lengths)
        return torch.where(ended, total, total / (weight * (1 - discount)))


def awr_loss(action: Tensor, logged: Tensor, advantage: Tensor, temperature: float) -> Tensor:
    """Squared error of the actions, weighted by exp(advantage / temperature). The weights are capped and sum to 1."""
    weight = (advantage / temperature).exp().clamp(1e-20, MAX_WEIGHT)
    return (weight * (action - logged).square().mean(-1)).sum() / weight.sum()


class MacawAgent(Agent):
    def __init__(self, net: Macaw, latents: Tensor) -> None:
        self.net, self.latents, self.device = net, latents, latents.device
        net.domain.limit(self)

    def decide(self, obs: Tensor) -> Tensor:
        domain = self.net.domain
        return domain.action.restore(
            vmap(self.net.action)(self.latents.expand(len(obs), -1, -1), domain.obs.clipped(obs))
        )
