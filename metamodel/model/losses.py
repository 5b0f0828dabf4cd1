"""The decoder's losses."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.logs import Transitions
from .domain import Domain
from .heads import DynamicsHead, Gaussian, RewardHead

BEND_COST = 0.05
# Most of the error in dynamics is at rare contacts, so their loss stays near to squared error.
DYNAMICS_BETA, DYNAMICS_WEIGHT = 0.85, 3.0


def gaussian_loss(predicted: Gaussian, target: Tensor, beta: float = 0.5) -> Tensor:
    """The mean of v^beta * ((x - mu)^2 / v + log v) / 2, with no gradient through the leading power of the variance.

    That weight (beta-NLL) stops the model from giving up on hard rows by raising their variance.
    """
    mean, log_variance = predicted
    nll = (target - mean).square() * torch.exp(-log_variance) + log_variance
    return 0.5 * ((beta * log_variance.detach()).exp() * nll).mean()


def dynamics_loss(head: DynamicsHead, domain: Domain, rows: Transitions, z: Tensor) -> Tensor:
    change, logit = head(domain.inputs(rows.obs, rows.action), z)
    loss = DYNAMICS_WEIGHT * gaussian_loss(change, domain.change.clipped(rows.next_obs - rows.obs), DYNAMICS_BETA)
    if domain.learns_termination:
        loss = loss + 0.2 * F.binary_cross_entropy_with_logits(logit, rows.terminated.float())
    return loss


def reward_loss(head: RewardHead, domain: Domain, rows: Transitions, z: Tensor) -> Tensor:
    reward, bend = head(domain.outcome_inputs(rows.obs, rows.action, rows.next_obs), z)
    # `weights` needs a constant, and if charged for it learns |x| where +x and -x are meant. A `goal` must be
    # charged, or it spends one of phi's dimensions on a constant.
    if head.form == "weights":
        bend = bend - bend.mean((1, 2), keepdim=True)
    return gaussian_loss(reward, domain.reward(rows.reward)) + BEND_COST * bend.square().sum(-1).mean()
