"""The decoder's two halves, and the forms through which the task can enter each.

Axes: inputs are [members or 1, tasks or 1, rows, features] and z is [tasks, z]. All values are standardised.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from ..planners.networks import ALL, StackedMLP

RewardForm = Literal["shared", "weights", "goal", "free"]
DynamicsForm = Literal["shared", "gain", "free"]

LOG_VARIANCE_FLOOR, LOG_VARIANCE_SPAN = -9.0, 11.0
REWARD_WIDTH = 64
REWARD_FEATURES = {"shared": 0, "weights": 4, "goal": 3, "free": 0}
KNOTS = [0, 0.1, 0.2, 0.35, 0.6, 1, 1.5, 2.2, 1e6]  # of g, which is linear between them


class Gaussian(NamedTuple):
    mean: Tensor
    log_variance: Tensor

    @staticmethod
    def bounded(mean: Tensor, raw: Tensor) -> "Gaussian":
        return Gaussian(mean, LOG_VARIANCE_FLOOR + LOG_VARIANCE_SPAN * torch.sigmoid(raw + 1))

    def sample(self, generator: torch.Generator | None) -> Tensor:
        noise = torch.randn(self.mean.shape, generator=generator, device=self.mean.device)
        return torch.addcmul(self.mean, (0.5 * self.log_variance).exp(), noise)


def beside(x: Tensor, z: Tensor) -> Tensor:
    rows = (len(x), len(z), x.shape[2])
    return torch.cat([x.expand(*rows, -1), z[:, None].expand(*rows, -1)], dim=-1)


class DynamicsHead(nn.Module):
    """(s, a, z) -> a Gaussian over the change of state, and the logit of termination.

    shared: f(s, a).   gain: W (h(s, a) * (1 + B z)), which is linear in z.   free: f(s, a, z).
    """

    def __init__(
        self, form: DynamicsForm, members: int, sizes: list[int], z_size: int, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.form = form
        inputs, *hidden, obs_size = sizes
        inputs += z_size * (form == "free")
        self.net = StackedMLP(members, [inputs, *hidden, 2 * obs_size + 1], generator, smooth=True)
        if form == "gain":
            self.gain = nn.Parameter(0.1 * torch.randn(members, z_size, hidden[-1], generator=generator))

    def forward(self, x: Tensor, z: Tensor) -> tuple[Gaussian, Tensor]:
        out = self.net(beside(x, z) if self.form == "free" else x, self.task_gain(z))
        return Gaussian.bounded(*out[..., :-1].chunk(2, dim=-1)), out[..., -1]

    def task_gain(self, z: Tensor, members: slice = ALL) -> Tensor | None:
        return 1 + (z @ self.gain[members])[:, :, None] if self.form == "gain" else None


class RewardHead(nn.Module):
    """(s, a, s', z) -> a Gaussian over the reward. With c and phi blind to the task:

    shared: c.   weights: c + phi . A z.   goal: c - g(k |phi - A z|), g rising.   free: f(s, a, s', z).

    k lets some goals forgive more than others. Without it, the fit would explain a wide goal as a near one.

    c and phi are a linear map plus a network. Training charges for the network's part (`bend`), so whatever
    can be linear is, and holds in states beyond the logs.
    """

    knots: Tensor

    def __init__(self, form: RewardForm, members: int, inputs: int, z_size: int, generator: torch.Generator) -> None:
        super().__init__()
        self.form, features = form, REWARD_FEATURES[form]
        inputs += z_size * (form == "free")
        self.net = StackedMLP(members, [inputs, REWARD_WIDTH, REWARD_WIDTH, 2 + features], generator, smooth=True)
        self.linear = nn.Parameter(0.02 * torch.randn(members, 1, inputs, 1 + features, generator=generator))
        if features:
            self.task_map = nn.Parameter(torch.randn(members, z_size, features, generator=generator) / z_size**0.5)
        if form == "goal":
            self.log_slopes = nn.Parameter(torch.zeros(members, len(KNOTS) - 1, 1))
            self.sharpness = nn.Parameter(torch.zeros(members, 1, 1, features))
            self.register_buffer("knots", torch.tensor(KNOTS))

    def forward(self, x: Tensor, z: Tensor) -> tuple[Gaussian, Tensor]:
        x = beside(x, z) if self.form == "free" else x
        out = self.net(x)
        bend = out[..., 1:]
        both = bend + (x.flatten(1, 2) @ self.linear[:, 0]).view(bend.shape)
        reward, phi = both[..., 0], both[..., 1:]
        if (task := self.task_vector(z)) is not None:
            reward = reward + self.earned(phi, task)
        return Gaussian.bounded(reward, out[..., 0]), bend * (self.form != "free")

    def task_vector(self, z: Tensor, members: slice = ALL) -> Tensor | None:
        """A z, in the forms that have it."""
        return (z @ self.task_map[members])[:, :, None] if REWARD_FEATURES[self.form] else None

    def earned(self, phi: Tensor, task: Tensor, members: slice = ALL) -> Tensor:
        """The part of the reward that depends on the task."""
        if self.form == "weights":
            return (phi * task).sum(-1)
        offset = (phi - task) * (task * self.sharpness[members]).sum(-1, keepdim=True).tanh().exp()
        distance = (offset.square().sum(-1, keepdim=True) + 1e-6).sqrt()
        covered = distance.clamp(self.knots[:-1], self.knots[1:]) - self.knots[:-1]
        return -(covered.flatten(1, 2) @ self.log_slopes[members].exp()).view(offset.shape[:-1])
