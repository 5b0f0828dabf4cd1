"""The ensemble's loss, on the logs and in fine-tuning alike."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.logs import Transitions
from ..planners.networks import Weights
from .domain import Domain
from .world import DynamicsHead, Gaussian, RewardHead, WorldModel

NONLINEAR_PENALTY = 0.05
# Most of the error in dynamics is at rare contacts, so their loss stays near to squared error.
DYNAMICS_BETA, DYNAMICS_WEIGHT = 0.85, 3.0


def decoder_loss(
    world: WorldModel, rows: Transitions, z: Tensor, generator: torch.Generator, net: Weights | None = None
) -> Tensor:
    """On [members, tasks, rows]: each member learns from rows of its own, and its dynamics from a mirror image.
    `net` takes the place of the dynamics' own weights."""
    domain = world.domain
    mirrored = domain.mirror(
        rows, torch.randint(domain.symmetries, (world.members,), generator=generator, device=z.device)
    )
    loss = dynamics_loss(world.dynamics, domain, mirrored, z, net)
    return loss + reward_loss(world.rewards, domain, rows, z) if domain.has_rewards else loss


def dynamics_loss(
    head: DynamicsHead, domain: Domain, rows: Transitions, z: Tensor, net: Weights | None = None
) -> Tensor:
    change, logit = head.at(z, net=net)(domain.inputs(rows.obs, rows.action))
    loss = DYNAMICS_WEIGHT * gaussian_loss(change, domain.target(rows.next_obs - rows.obs), DYNAMICS_BETA)
    if domain.learns_termination:
        loss = loss + 0.2 * F.binary_cross_entropy_with_logits(logit[..., 0], rows.terminated.float())
    return loss


def free_run_loss(world: WorldModel, rows: Transitions, is_real: Tensor, z: Tensor) -> Tensor:
    """The log of the squared error along rows [steps, members, tasks, rows], so that each step counts alike. All
    of them together weigh what one step does in `dynamics_loss`.

    Fitted to single steps, a model of noisy readings learns to smooth them, and drifts when it is fed its own output.
    """
    domain, layout, head, state, path = world.domain, world.domain.layout, world.dynamics.at(z), rows.obs[0], []
    for action, following in zip(rows.action, rows.next_obs[..., layout.observed : layout.present], strict=True):
        state = domain.advance(state, action, head(domain.inputs(state, action))[0].mean, following)
        path.append(domain.observed(state))
    errors = (torch.stack(path) - domain.observed(rows.next_obs)) / domain.change.std * is_real[..., None]
    squares = errors.square().mean((1, 2, 3)) + 1e-6
    return DYNAMICS_WEIGHT / 2 * (squares[0].detach() ** DYNAMICS_BETA * squares.log()).mean()


def reward_loss(head: RewardHead, domain: Domain, rows: Transitions, z: Tensor) -> Tensor:
    reward, nonlinear = head.at(z)(domain.with_change(domain.inputs(rows.obs, rows.action), rows.next_obs - rows.obs))
    # `weights` needs a constant, and if penalised for it learns |x| where +x and -x are meant. A `goal` must be
    # penalised, or it spends one of phi's dimensions on a constant.
    if head.form == "weights":
        nonlinear = nonlinear - nonlinear.mean((1, 2), keepdim=True)
    penalty = NONLINEAR_PENALTY * (head.form != "free") * nonlinear.square().sum(-1).mean()
    return gaussian_loss(reward, domain.reward(rows.reward[..., None])) + penalty


def gaussian_loss(predicted: Gaussian, target: Tensor, beta: float = 0.5) -> Tensor:
    """beta-NLL (Seitzer et al., 2022): v^beta * ((x - mu)^2 / v + log v) / 2, with no gradient through v^beta.

    That weight stops the model from giving up on hard rows by raising their variance.
    """
    log_variance = predicted.log_variance
    nll = (target - predicted.mean).square() * torch.exp(-log_variance) + log_variance
    return 0.5 * ((beta * log_variance.detach()).exp() * nll).mean()
