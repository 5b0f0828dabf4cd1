"""CORRO: InfoNCE on each transition's code, which raises the lower bound I(Z; r, s' | s, a).

A negative keeps the positive's (s, a) and takes (r, s') from a conditional VAE of all tasks, or from reward noise.
With the anchor's (s, a), negatives would lie nearer to the anchor than any positive, and the codes would collapse.
"""

import torch
from torch import Tensor

from ..data.logs import Transitions
from ..planners.networks import StackedMLP
from .objective import Contexts, Objective, Setup

ANCHORS = 4  # from each context
LATENT = 8
VAE_SHARE = 0.3  # of the updates, which come first and fit the VAE alone
VAE_NOISE = 0.2  # of its decoder, in standard deviations of the outcome


class Corro(Objective):
    attends = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        inputs, outcomes = setup.domain.obs_size + setup.domain.action_size, setup.domain.layout.observed + 1
        hidden = [setup.config.model.width] * 2
        self.recogniser = StackedMLP(1, [inputs + outcomes, *hidden, 2 * LATENT], setup.generator)
        self.decoder = StackedMLP(1, [inputs + LATENT, *hidden, outcomes], setup.generator)

    def loss(self, contexts: Contexts) -> Tensor:
        settings = self.config.objective
        if settings.negatives == "generated" and contexts.progress < VAE_SHARE:
            return self._vae_loss(contexts.rows, contexts.generator)
        negatives = self._negatives(contexts.rows.rows((slice(None), slice(ANCHORS))), contexts.generator)
        positives = contexts.codes[:, :ANCHORS]
        anchors = positives.roll(len(positives) // 2, 0)  # from the same task's other context
        return info_nce(anchors, positives, self.encoder.codes(self.domain, negatives), settings.temperature)

    def _vae_loss(self, rows: Transitions, generator: torch.Generator) -> Tensor:
        inputs, outcomes = self.domain.inputs(rows.obs, rows.action), self.domain.outcomes(rows)
        mean, log_variance = self.recogniser(torch.cat([inputs, outcomes], dim=-1)[None])[0].chunk(2, dim=-1)
        latent = mean + (0.5 * log_variance).exp() * torch.randn(mean.shape, generator=generator, device=mean.device)
        errors = (self.decoder(torch.cat([inputs, latent], dim=-1)[None])[0] - outcomes) / VAE_NOISE
        divergence = mean.square() + log_variance.exp() - log_variance - 1
        return 0.5 * (errors.square().sum(-1) + divergence.sum(-1)).mean()

    @torch.no_grad()
    def _negatives(self, positives: Transitions, generator: torch.Generator) -> Transitions:
        """[contexts, anchors] -> [contexts, anchors, negatives]"""
        settings, domain = self.config.objective, self.domain
        rows = Transitions(*(x.unsqueeze(2).repeat_interleave(settings.negative_count, dim=2) for x in positives))
        noise = torch.randn(*rows.reward.shape, LATENT, generator=generator, device=rows.reward.device)
        if settings.negatives == "noise":
            return rows._replace(reward=rows.reward + settings.reward_noise * domain.reward.std * noise[..., 0])
        outcomes = self.decoder(torch.cat([domain.inputs(rows.obs, rows.action), noise], dim=-1)[None])[0]
        next_obs, reward = (
            domain.advance(rows.obs, rows.action, outcomes[..., :-1]),
            domain.reward.restore(outcomes[..., -1]),
        )
        return rows._replace(next_obs=next_obs, reward=reward)


def info_nce(anchors: Tensor, positives: Tensor, negatives: Tensor, temperature: float) -> Tensor:
    """-log softmax of the positive among the anchor's dot products, for codes [..., z] and negatives [..., n, z]."""
    candidates = torch.cat([positives.unsqueeze(-2), negatives], dim=-2)
    return -((candidates * anchors.unsqueeze(-2)).sum(-1) / temperature).log_softmax(-1)[..., 0].mean()
