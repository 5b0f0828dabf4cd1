"""What acts in a model-free run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor, nn

from ..config import Config
from ..data.logs import Logs, Transitions
from ..errors import MetamodelError
from ..model.domain import Domain
from ..model.world import Encoder
from ..planners.networks import Scaler
from ..planners.policy import Agent, Policy

Loss = Callable[[torch.Generator], Tensor]
Z_RADIUS = 2.0  # of the training tasks, as the actor-critic sees them


@dataclass(frozen=True, eq=False)
class Task:
    context: Transitions
    z: Tensor  # [1, z]

    def step(self, *_: object, **__: object) -> NoReturn:
        raise MetamodelError("this run is model-free, so it has no dynamics to step; pass this to its `agent`")


class Backbone(nn.Module):
    keeps_history = False
    """Its agent cannot be replaced in the middle of an episode."""

    def __init__(self, config: Config, domain: Domain, encoder: Encoder | None, generator: torch.Generator) -> None:
        super().__init__()
        self.config, self.domain, self.encoder = config, domain, encoder

    def encode(self, context: Transitions) -> Tensor:
        """[rows] -> [z]"""
        assert self.encoder is not None
        return self.encoder(self.domain, context)

    def agent(self, contexts: Sequence[Transitions]) -> Agent:
        """For one task a context. An empty context stands for a task of which nothing is known."""
        raise NotImplementedError

    def loss_on(self, logs: Logs) -> Loss:
        """For a backbone that is trained by plain gradient descent."""
        raise NotImplementedError

    def task_vectors(self, contexts: Sequence[Transitions]) -> Tensor:
        return torch.stack([self.encode(context) if context.size else self.average_task() for context in contexts])

    def average_task(self) -> Tensor:
        """[z]"""
        raise NotImplementedError


class ZPolicy(Backbone):
    """The actor-critic on (s, z)."""

    def __init__(self, config: Config, domain: Domain, encoder: Encoder | None, generator: torch.Generator) -> None:
        super().__init__(config, domain, encoder, generator)
        self.net = domain.new_policy(config.model.z_size, config.policy.learner.width, generator)
        self.scaler = Scaler(config.model.z_size)

    def fit_scale(self, z: Tensor) -> None:
        """Objectives spread z very differently, and a policy is slow to notice a narrow input."""
        self.scaler.mean.copy_(z.mean(0))
        self.scaler.std.fill_(z.var(0).sum().sqrt().clamp(min=1e-3) / Z_RADIUS)

    def average_task(self) -> Tensor:
        return self.scaler.mean

    def agent(self, contexts: Sequence[Transitions]) -> Agent:
        return self.domain.limit(Policy(self.net, self.scaler(self.task_vectors(contexts))))
