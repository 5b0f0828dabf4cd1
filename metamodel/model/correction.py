"""What a context adds to the ensemble beyond z. With f a member's standardised change of state and h its last hidden
layer, the corrected change is

    keep * f(x, z) + [h(x), x, 1] W,   where x = (s, a M)

M is the motor map: how commands become the actions that the model knows. W is the mean of a Bayesian last layer.
Where `keep` is under 1, W also holds the share of a linear model that takes the network's place.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..data.logs import Transitions
from ..planners.networks import Members
from .domain import Domain
from .world import Ensemble, Gaussian, TaskDynamicsHead, WorldModel

SAMPLED_ROWS = 2000
ROWS_AT_ONCE = 100_000  # all the logs in float64 would take several times their own memory


class Correction(NamedTuple):
    """Of one task, or stacked on a first axis of tasks."""

    motors: Tensor  # [action, action] M, in the environment's units
    keep: Tensor  # [obs]
    weights: Tensor  # [members, features, obs] W
    basis: Tensor  # [features, directions] in which the first member's posterior is diagonal
    spectrum: Tensor  # [directions, obs] its variance in each of them
    widening: Tensor  # [obs] added to the log variance of the noise
    persistence: Tensor  # [obs] the correlation of one step's error with the next one's

    @staticmethod
    def none(world: WorldModel) -> "Correction":
        """It changes nothing."""
        domain, features = world.domain, feature_count(world)
        zeros, size = domain.moving.new_zeros, domain.obs_size
        directions = 2 * features - world.dynamics.net.shapes[-2][1]
        return Correction(
            torch.eye(domain.action_size).to(domain.moving),
            zeros(size) + 1,
            zeros(world.members, features, size),
            zeros(features, directions),
            zeros(directions, size),
            zeros(size),
            zeros(size),
        )

    @staticmethod
    def stack(corrections: Sequence["Correction"]) -> "Correction":
        return Correction(*(torch.stack(parts) for parts in zip(*corrections, strict=True)))


class CorrectionPrior(nn.Module):
    """The Bayesian last layer's weights are `root` times a standard normal vector, times a scale that each context
    chooses. So [h, x, 1] `root` are its features, and they can be trained, as in ALPaCA (Harrison et al., 2018)."""

    root: Tensor  # [members, features, features]
    linear: Tensor  # [x + 1, obs] a linear model of all the training tasks

    def __init__(self, root: Tensor, linear: Tensor) -> None:
        super().__init__()
        self.register_buffer("root", root)
        self.register_buffer("linear", linear)

    @staticmethod
    def untrained(world: WorldModel, rows: Transitions) -> "CorrectionPrior":
        """Every feature counts the same."""
        some = rows.rows(slice(None, None, -(-rows.size // SAMPLED_ROWS)))
        head = world.dynamics.at(world.encode(some)[None])
        sizes = features(head, world.domain.inputs(some.obs, some.action)[None, None]).square().mean((1, 2))
        root = torch.diag_embed((sizes + sizes.mean(-1, keepdim=True)).rsqrt())
        return CorrectionPrior(root, _linear_model(world.domain, rows))


def _linear_model(domain: Domain, rows: Transitions) -> Tensor:
    size = domain.obs_size + domain.action_size + 1
    gram = 1e-4 * rows.size * torch.eye(size, dtype=torch.float64, device=rows.obs.device)
    moments = gram.new_zeros(size, domain.obs_size)
    for start in range(0, rows.size, ROWS_AT_ONCE):
        some = rows.rows(slice(start, start + ROWS_AT_ONCE))
        x = with_constant(domain.inputs(some.obs, some.action)).double()
        gram += x.T @ x
        moments += x.T @ domain.change.clipped(some.next_obs - some.obs).double()
    return torch.linalg.solve(gram, moments).float().contiguous()


class CorrectedHead(NamedTuple):
    """Stands in for a `TaskDynamicsHead`, with the correction folded into each task's last layer."""

    plain: TaskDynamicsHead
    last: tuple[Tensor, Tensor, Tensor]  # [members * tasks, h or x or 1, outputs]
    widening: Tensor  # [tasks, 1, obs]
    posterior: tuple[Tensor, Tensor] | None = None  # basis and spectrum, if the Gaussians are to carry its variance

    def __call__(self, x: Tensor) -> tuple[Gaussian, Tensor]:
        h, (of_h, of_x, bias) = hidden(self.plain, x), self.last
        x_rows, h_rows = (part.expand(*h.shape[:-1], -1).reshape(len(bias), -1, part.shape[-1]) for part in (x, h))
        out = torch.baddbmm(bias, x_rows, of_x).baddbmm(h_rows, of_h)
        size, doubt = out.shape[-1] // 2, None
        mean, raw_variance, logit = out.view(*h.shape[:-1], 2 * size + 1).split_with_sizes([size, size, 1], dim=-1)
        if self.posterior:
            doubt = (torch.cat([h[0], with_constant(x[0])], dim=-1) @ self.posterior[0]).square() @ self.posterior[1]
        return Gaussian(mean, raw_variance, self.widening, doubt), logit


def corrected(
    world: WorldModel, z: Tensor, correction: Correction | None, members: Members, doubts: bool = False
) -> Ensemble:
    """`world.at(z, members)` with each task's correction. `doubts` needs the first member among them."""
    ensemble = world.at(z, members)
    if correction is None:
        return ensemble
    head, size = ensemble.dynamics, world.domain.obs_size
    assert isinstance(head, TaskDynamicsHead)
    net = head.net
    weight, bias = (part[:, None].expand(-1, len(z), -1, -1) for part in net.last)
    weight = weight if net.gain is None else weight * net.gain.mT
    skipped = weight.new_zeros(*weight.shape[:2], size + world.domain.action_size, weight.shape[-1])
    mean, rest = torch.cat([weight, skipped, bias], dim=2).tensor_split([size], dim=-1)
    mean = mean * correction.keep[:, None] + correction.weights.transpose(0, 1)[members]
    posterior = (correction.basis.clone(), correction.spectrum.clone()) if doubts else None
    parts = torch.cat([mean, rest], dim=-1).flatten(0, 1).split([weight.shape[2], skipped.shape[2], 1], dim=1)
    of_h, of_x, bias = (part.clone(memory_format=torch.contiguous_format) for part in parts)
    folded = CorrectedHead(head, (of_h, of_x, bias), correction.widening[:, None].clone(), posterior)
    is_sound = not z.is_meta and (correction.motors == torch.eye(world.domain.action_size).to(z)).all()
    return ensemble._replace(dynamics=folded, motors=None if is_sound else correction.motors.clone())


def features(head: TaskDynamicsHead, x: Tensor) -> Tensor:
    """[h, x, 1] as [members, tasks or 1, rows, features]."""
    h = hidden(head, x)
    return torch.cat([h, with_constant(x).expand(*h.shape[:-1], -1)], dim=-1)


def hidden(head: TaskDynamicsHead, x: Tensor) -> Tensor:
    inputs = head.inputs(x)
    return head.net.features(inputs.flatten(1, 2)).unflatten(1, inputs.shape[1:3])


def feature_count(world: WorldModel) -> int:
    return world.dynamics.net.shapes[-2][1] + world.domain.obs_size + world.domain.action_size + 1


def with_constant(x: Tensor) -> Tensor:
    return nn.functional.pad(x, (0, 1), value=1.0)
