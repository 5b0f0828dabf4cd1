"""What every objective is given, and what it must supply."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..config import Config, ModelSettings
from ..data.logs import Transitions
from ..data.sampler import Sampler
from ..model.domain import Domain
from ..model.world import Encoder


class Setup(NamedTuple):
    config: Config
    domain: Domain
    """Sizes (`obs_size`, `action_size`) and scalers (`obs`, `action`, `change`, `reward`)."""
    task_count: int
    generator: torch.Generator


class Contexts(NamedTuple):
    """One batch. Its first half is from some tasks' whole logs, and its second from one episode of each of them."""

    tasks: Tensor  # [contexts] each one's index among the training tasks
    rows: Transitions  # [contexts, rows]
    codes: Tensor  # [contexts, rows, z] each transition's
    z: Tensor  # [contexts, z]
    sampler: Sampler
    generator: torch.Generator
    progress: float
    """The share of the updates that is done."""

    @staticmethod
    def draw(
        encoder: Encoder,
        domain: Domain,
        sampler: Sampler,
        settings: ModelSettings,
        generator: torch.Generator,
        progress: float = 0.0,
        full: bool = False,
    ) -> "Contexts":
        """With `full`, tasks repeat where there are too few to fill the batch."""
        tasks = sampler.tasks(size := settings.tasks_per_batch, generator)
        tasks = tasks.repeat(size)[:size] if full else tasks
        rows = Transitions.join(
            [draw(tasks, settings.context_rows, generator) for draw in (sampler.rows, sampler.episode_rows)]
        )
        codes = encoder.codes(domain, rows)
        return Contexts(tasks.repeat(2), rows, codes, encoder.pool(codes), sampler, generator, progress)


class Objective(nn.Module):
    """Owns the encoder and any networks of its own. All of them descend `loss`."""

    attends = False
    """Codes have unit length and are pooled by attention, which is learned with the policy."""
    has_loss = True
    """If not, the whole encoder is learned with the policy."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.config, self.domain = setup.config, setup.domain
        self.encoder = Encoder(setup.domain, setup.config.model, setup.generator, self.attends)

    def loss(self, contexts: Contexts) -> Tensor:
        raise NotImplementedError
