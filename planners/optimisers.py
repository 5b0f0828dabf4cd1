"""Sampling optimisers over action sequences. They see only a scoring function."""

from collections.abc import Callable

import torch
from torch import Tensor

from .settings import SearchSettings

Score = Callable[[Tensor], Tensor]  # [tasks, plans, horizon, action] -> [tasks, plans]


def cem_weights(scores: Tensor, settings: SearchSettings) -> Tensor:
    """The cross-entropy method: equal weight on the best plans."""
    elites = scores.topk(max(1, round(settings.elite_share * scores.shape[-1]))).indices
    return torch.zeros_like(scores).scatter_(-1, elites, 1 / elites.shape[-1])


def mppi_weights(scores: Tensor, settings: SearchSettings) -> Tensor:
    """MPPI (Williams et al., 2017): softmax(score / temperature), with scores in units of their own spread."""
    return torch.softmax(scores / (settings.temperature * scores.std(-1, keepdim=True) + 1e-9), dim=-1)


WEIGHTS = {"cem": cem_weights, "mppi": mppi_weights}


def optimise(score: Score, mean: Tensor, settings: SearchSettings, generator: torch.Generator) -> Tensor:
    """Improve `mean` [tasks, horizon, action] within [-1, 1] by refitting a Gaussian to its weighted samples."""
    tasks, horizon, size = mean.shape
    std = torch.full_like(mean, settings.noise)
    for _ in range(settings.iterations):
        # Mirrored pairs cancel in the mean wherever the score does not care.
        noise = torch.randn(tasks, (settings.plans + 1) // 2, horizon, size, generator=generator, device=mean.device)
        plans = (mean[:, None] + std[:, None] * torch.cat([noise, -noise], dim=1)[:, : settings.plans]).clamp(-1, 1)
        scores = score(plans)
        finite = scores.isfinite()
        worst = scores.where(finite, torch.inf).amin(-1, keepdim=True).nan_to_num(posinf=0)
        weights = WEIGHTS[settings.optimiser](scores.where(finite, worst - 1), settings)[..., None, None]
        mean = (weights * plans).sum(1)
        if settings.optimiser == "cem":
            std = (weights * (plans - mean[:, None]).square()).sum(1).sqrt().clamp(min=0.1 * settings.noise)
    return mean
