"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each layer's gradient covariances.

    W -= rate * L Adam(L^T G R) R^T, where L and R hold the eigenvectors of E[G G^T] and of E[G^T G]

An update costs more than Adam's, but the ensemble gets much further in the same time.
"""

import torch
from torch import Tensor, nn

from .networks import StackedMLP

SQUARES_DECAY, COVARIANCE_DECAY = 0.99, 0.95
TURN_EVERY, OBSERVED = 40, 10  # updates between two turns of the basis, and the gradients of those that it is told


class Soap(nn.Module):
    """Holds the optimiser's state alone, so that it is saved like any module's."""

    def __init__(
        self, net: StackedMLP, weight_decay: float, momentum: float = 0.9, turn_every: int = TURN_EVERY
    ) -> None:
        super().__init__()
        self.split, self.weight_decay, self.momentum, self.turn_every = net.layers, weight_decay, momentum, turn_every
        self.weights = [net.flat]  # in a list, or they would be saved twice
        self.layers = nn.ModuleList(_Layer(weight) for weight, _ in net.layers(net.flat))

    def minimise(self, loss: Tensor, rate: float, step: int) -> None:
        """A whole update, with the gradient clipped, where the network is all that learns."""
        (flat,) = self.weights
        flat.grad = torch.autograd.grad(loss, flat)[0].nan_to_num_(0, 0, 0)
        nn.utils.clip_grad_norm_(flat, 1.0)
        self.step(flat, rate, step)
        flat.grad = None

    @torch.no_grad()
    def step(self, flat: Tensor, rate: float, step: int) -> None:
        """The `step`-th update, counting from 0, of the network's parameter from its gradient."""
        assert flat.grad is not None
        flat.mul_(1 - rate * self.weight_decay)
        rate *= (1 - SQUARES_DECAY ** (step + 1)) ** 0.5 / (1 - self.momentum ** (step + 1))
        for layer, (weight, bias), grads in zip(self.layers, self.split(flat), self.split(flat.grad), strict=True):
            direction = layer(torch.cat(grads, dim=1), step, self.momentum, self.turn_every)
            weight.sub_(direction[:, :-1], alpha=rate)
            bias.sub_(direction[:, -1:], alpha=rate)


class _Layer(nn.Module):
    """The bias counts as one more row of the weight. Both moments are kept in the eigenbasis."""

    moments: Tensor
    row_covariance: Tensor
    column_covariance: Tensor
    row_basis: Tensor
    column_basis: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        members, inputs, outputs = weight.shape
        self.register_buffer("moments", weight.new_zeros(2, members, inputs + 1, outputs))
        for side, size in (("row", inputs + 1), ("column", outputs)):
            self.register_buffer(f"{side}_covariance", weight.new_zeros(members, size, size))
            self.register_buffer(f"{side}_basis", torch.eye(size, device=weight.device).repeat(members, 1, 1))

    def forward(self, grad: Tensor, step: int, momentum: float, turn_every: int) -> Tensor:
        first, second = self.moments
        if step % (turn_every // OBSERVED) == 0:
            self.row_covariance.baddbmm_(grad, grad.mT, beta=COVARIANCE_DECAY)
            self.column_covariance.baddbmm_(grad.mT, grad, beta=COVARIANCE_DECAY)
        if step % turn_every == 0:
            carried = self._out_of_basis(first)
            self.row_basis.copy_(_eigenvectors(self.row_covariance))
            self.column_basis.copy_(_eigenvectors(self.column_covariance))
            first.copy_(self._into_basis(carried))
        grad = self._into_basis(grad)
        # The small constants keep idle directions from decaying into denormals, which are slow.
        first.lerp_(grad + 1e-20, 1 - momentum)
        second.lerp_(grad.square_().add_(1e-16), 1 - SQUARES_DECAY)
        # After a turn, momentum may lie in a direction whose squares are still those of an idle one.
        return self._out_of_basis((first / second.sqrt()).clamp_(-1, 1))

    def _into_basis(self, x: Tensor) -> Tensor:
        return self.row_basis.mT @ x @ self.column_basis

    def _out_of_basis(self, x: Tensor) -> Tensor:
        return self.row_basis @ x @ self.column_basis.mT


def _eigenvectors(covariance: Tensor) -> Tensor:
    # In float32 the solver can fail on a matrix of low rank. A diverged loss is reported by the training loop.
    return torch.linalg.eigh(covariance.double().nan_to_num(0, 0, 0)).eigenvectors
