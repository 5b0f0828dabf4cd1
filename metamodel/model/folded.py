"""The step that planners call most, the ensemble's mean in one task, in as few operations as it can have.

z, the residual and the reward's linear part are multiplied into the weights once, and the variances are left out. That
halves the time of a step, on one row and on thousands.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from ..planners.networks import CLIP, Weights
from .world import Ensemble, TaskRewardHead

CHUNK_ROWS = 2048  # at once, so that the layers' outputs stay in the cache
MANY_ROWS = 48  # from which bfloat16 pays in a step alone, with no backward pass


class FoldedEnsemble:
    """Rows are [rows, dim], and the other arguments are those of `Ensemble`."""

    def __init__(self, ensemble: Ensemble) -> None:
        self.domain = domain = ensemble.domain
        self.mirror = ensemble.mirror and (ensemble.mirror[0][0], ensemble.mirror[1][0])
        self.motors = None if ensemble.motors is None else ensemble.motors[0]
        self.dynamics, self.rewards = _dynamics(ensemble), _rewards(ensemble.rewards)
        # As tensors, because on one row an operation with a Python number takes twice as long.
        members, moving = len(ensemble.rewards.linear), domain.moving
        self.share, self.floor = moving.new_tensor(1 / members), moving.new_tensor(1e-12)
        self.column_shares = torch.full_like(moving, 1 / members / len(moving))
        self.reward_scale = domain.reward.mean, domain.reward.std / members
        self.change_bounds = -CLIP * moving, CLIP * moving

    def step(self, obs: Tensor, action: Tensor, exogenous: Tensor | None) -> tuple[Tensor, ...]:
        """The next state, reward, logit of termination and disagreement."""
        if obs.shape[0] > CHUNK_ROWS:
            chunks = obs.split(CHUNK_ROWS), action.split(CHUNK_ROWS)
            following = [None] * len(chunks[0]) if exogenous is None else exogenous.split(CHUNK_ROWS)
            return tuple(map(torch.cat, zip(*map(self.step, *chunks, following), strict=True)))
        next_obs, logit, x, changes, change = self.advance(obs, action, exogenous)
        disagreement = ((changes - change).square().sum(0) @ self.column_shares + self.floor).sqrt()
        rewards = self.rewards(torch.cat([x.expand(len(changes), -1, -1), changes.clamp(*self.change_bounds)], dim=2))
        offset, scale = self.reward_scale
        return next_obs, torch.addcmul(offset, rewards.sum(0).view(-1), scale), logit, disagreement

    def advance(
        self, obs: Tensor, action: Tensor, exogenous: Tensor | None, disturbance: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """The next state and its logit; then the networks' inputs, each member's change, and the mean of those."""
        obs = obs @ self.mirror[0] if self.mirror else obs
        x = self.domain.inputs(obs, action, self.motors)[None]
        out = self.dynamics(x)
        mean = out.sum(0) * self.share
        change = mean[:, :-1]
        next_obs = self.domain.advance(obs, action, change if disturbance is None else change + disturbance, exogenous)
        return next_obs @ self.mirror[1] if self.mirror else next_obs, mean[:, -1], x, out[..., :-1], change


def _dynamics(ensemble: Ensemble) -> Weights:
    """Its outputs are the standardised change of state, corrected, and then the logit of termination."""
    head, observed = ensemble.dynamics, ensemble.domain.layout.observed
    last, bias = (part[..., [*range(observed), -1]] for part in head.net.last)
    if not ensemble.residual:
        return _folded(head.net, last, bias, head.z, head.scales)
    inputs = ensemble.domain.obs_size + ensemble.domain.action_size
    of_x, constant, of_features = F.pad(ensemble.residual.weights[:, 0], (0, 1)).tensor_split([inputs, inputs + 1], 1)
    kept = F.pad((1 - ensemble.residual.share).view(1).expand(observed), (0, 1), value=1.0)
    net = _folded(head.net, kept * last + of_features, kept * bias + constant, head.z, head.scales)
    net.last[0][:, -inputs:] += of_x
    return net


def _rewards(head: TaskRewardHead) -> Callable[[Tensor], Tensor]:
    """Each member's standardised mean. A head that compares features with the task is left as it is."""
    if head.task is not None:
        return partial(_mean_reward, head)
    weight, bias = (part[..., 1:] for part in head.net.last)
    return _folded(head.net, torch.cat([weight, head.linear], dim=1), bias, head.z)


def _mean_reward(head: TaskRewardHead, x: Tensor) -> Tensor:
    return head(x[:, None])[0].mean


def _folded(net: Weights, last: Tensor, bias: Tensor, z: Tensor | None, scales: Tensor | None = None) -> Weights:
    """A network of x alone, with a skip, from one of x * `scales` and `z`. Its `last` layer may be given those too."""

    def of_x(weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        if z is not None:
            weight, bias = weight[:, : -z.shape[-1]], bias + z @ weight[:, -z.shape[-1] :]
        return (weight if scales is None else weight * scales[..., 0, :, :].mT).contiguous(), bias

    inputs, width = net.hidden[0][0].shape[1], net.hidden[-1][0].shape[2]
    skip, bias = of_x(F.pad(last, (0, 0, 0, width + inputs - last.shape[1]))[:, width:], bias)
    first, last = of_x(*net.hidden[0]), torch.cat([last[:, :width], skip], dim=1)
    narrow = net.reduced and [(first[0].to(net.reduced[0][0]), first[1].to(net.reduced[0][1])), *net.reduced[1:]]
    hidden = [first, *net.hidden[1:]]
    return replace(net, hidden=hidden, last=(last, bias), reduced=narrow, skip=True, many_rows=MANY_ROWS)
