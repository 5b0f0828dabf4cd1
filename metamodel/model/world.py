"""The meta-model: UNICORN's encoder from a context to z (Li et al., 2024), and as its decoder a probabilistic
ensemble from (s, a, z) to (s', r), as in PETS (Chua et al., 2018).

`WorldModel.at(z)` folds z into the weights. Planning and prediction step through what it returns.

Axes: z is [tasks, z], or has members first; all else is [members or 1, tasks or 1, rows, dim].
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..config import ModelSettings
from ..data.history import Layout
from ..data.logs import Transitions
from ..planners.networks import ALL, Members, StackedMLP, Weights
from .domain import Domain, side_by_side
from .residual import Residual

RewardForm = Literal["shared", "weights", "goal", "free"]
DynamicsForm = Literal["shared", "motors", "gain", "free"]

LOG_VARIANCE_FLOOR, LOG_VARIANCE_SPAN = -9.0, 11.0
REWARD_WIDTH = 64
FARTHEST_ZERO = 3.0  # standard deviations from the mean reward: a sign that never changes says nothing
BAND_STEPS = 20
DISTRUST = 0.1  # the log of the trust that a step loses for each further radius by which the members disagree
REWARD_FEATURES = {"shared": 0, "weights": 4, "goal": 3, "free": 0}
KNOTS = [0, 0.1, 0.2, 0.35, 0.6, 1, 1.5, 2.2, 1e6]  # of g, which is linear between them


class Structure(NamedTuple):
    """How the task enters each half of the decoder."""

    dynamics: DynamicsForm
    reward: RewardForm


class Gaussian(NamedTuple):
    mean: Tensor
    raw_variance: Tensor  # before it is bounded, which a step along the mean need not pay for
    widening: Tensor | None = None  # of the log variance, by a residual

    @property
    def log_variance(self) -> Tensor:
        bounded = LOG_VARIANCE_FLOOR + LOG_VARIANCE_SPAN * torch.sigmoid(self.raw_variance + 1)
        return bounded if self.widening is None else bounded + self.widening

    @property
    def epistemic(self) -> Tensor:
        """The variance of the mean between the members, which are on the first axis."""
        return spread(self.mean)

    @property
    def disagreement(self) -> Tensor:
        """That as one standard deviation for all columns."""
        return (self.epistemic.mean(-1) + 1e-12).sqrt()

    def sample(self, generator: torch.Generator | None) -> Tensor:
        noise = torch.randn(self.mean.shape, generator=generator, dtype=self.mean.dtype, device=self.mean.device)
        return torch.addcmul(self.mean, (0.5 * self.log_variance.detach()).exp(), noise)


class Encoder(nn.Module):
    """z is the mean of each transition's code, so neither the order nor the length of a context matters.

    With `attends`, codes have unit length and the mean is weighted by attention.
    """

    def __init__(
        self, domain: Domain, settings: ModelSettings, generator: torch.Generator, attends: bool = False
    ) -> None:
        super().__init__()
        inputs, width = domain.obs_size + domain.action_size + domain.layout.observed + 1, settings.encoder_width
        self.net = StackedMLP(1, [inputs, width, width, settings.z_size], generator)
        self.attention = StackedMLP(1, [settings.z_size, width, 1], generator) if attends else None
        self.signed_reward = settings.signed_reward

    def forward(self, domain: Domain, context: Transitions) -> Tensor:
        """[..., rows] -> [..., z]"""
        return self.pool(self.codes(domain, context))

    def codes(self, domain: Domain, rows: Transitions) -> Tensor:
        x = torch.cat([domain.inputs(rows.obs, rows.action), domain.outcomes(rows)], dim=-1)
        if self.signed_reward:
            zero = (-domain.reward.mean / domain.reward.std).clamp(-FARTHEST_ZERO, FARTHEST_ZERO)
            x = torch.cat([x[..., :-1], (x[..., -1:] - zero) * (x.shape[-1] - 1) ** 0.5], dim=-1)
        out = self.net(x[None])[0]
        return F.normalize(out, dim=-1) if self.attention else out.tanh()

    def pool(self, codes: Tensor) -> Tensor:
        return (self.attention(codes[None])[0].softmax(-2) * codes).sum(-2) if self.attention else codes.mean(-2)


class DynamicsHead(nn.Module):
    """Standardised (s, a) -> a Gaussian over the change of state, and the logit of termination.

    shared: f(s, a).   motors: f(s, a * (1 + B z)).   gain: W (h(s, a) * (1 + B z)).   free: f(s, a, z).
    """

    def __init__(
        self,
        form: DynamicsForm,
        members: int,
        sizes: list[int],
        z_size: int,
        generator: torch.Generator,
        skip: bool = False,
    ) -> None:
        super().__init__()
        self.form = form
        inputs, *hidden, obs_size = sizes
        inputs += z_size * (form == "free")
        self.net = StackedMLP(members, [inputs, *hidden, 2 * obs_size + 1], generator, smooth=True, skip=skip)
        if form == "gain":
            self.gain = nn.Parameter(0.1 * torch.randn(members, z_size, self.net.shapes[-2][1], generator=generator))
        if form == "motors":
            self.gain = nn.Parameter(0.1 * torch.randn(z_size, inputs - obs_size, generator=generator))
            self.obs_size = obs_size

    def add_linear(self, flat: Tensor, weights: Tensor) -> Tensor:
        """A copy of the network's parameter, in which the skip has gained a linear model [..., inputs + 1, obs]."""
        flat, inputs, outputs = flat.detach().clone(), weights.shape[-2] - 1, weights.shape[-1]
        last, bias = self.net.layers(flat)[-1]
        first = last.shape[1] - self.net.shapes[0][1]
        last[:, first : first + inputs, :outputs] += weights[..., :-1, :]
        bias[..., :outputs] += weights[..., -1:, :]
        return flat

    @torch.no_grad()
    def become_linear(self, weights: Tensor, noise: Tensor) -> None:
        """With that variance [obs], in every task. It still predicts termination as it did."""
        (last, bias), outputs = self.net.layers(self.net.flat)[-1], len(noise)
        last[..., :-1], bias[..., :outputs] = 0, 0
        bias[..., outputs:-1] = ((noise.log() - LOG_VARIANCE_FLOOR) / LOG_VARIANCE_SPAN).logit(eps=1e-3) - 1
        self.net.flat.copy_(self.add_linear(self.net.flat, weights))
        if self.form == "gain":
            self.gain.zero_()

    @torch.no_grad()
    def shrink_past(self, layout: Layout, amount: float) -> None:
        """A step of the group lasso (Yuan and Lin, 2006): a past input that explains nothing loses all its weight."""
        (first, _), *_, (last, _) = self.net.layers(self.net.flat)
        for weights in (first, last[:, -first.shape[1] :, : layout.observed]):
            past = weights[:, layout.present : layout.size]
            past *= (1 - amount / (past.square().mean(-1, keepdim=True).sqrt() + 1e-12)).relu()

    def at(self, z: Tensor, members: Members = ALL, net: Weights | None = None) -> "TaskDynamicsHead":
        weights = net or self.net.weights(members)
        if self.form == "gain":
            weights = weights.with_gain(1 + (z @ self.gain[members])[:, :, None])
        if self.form == "motors":
            return TaskDynamicsHead(
                weights, None, F.pad(1 + z @ self.gain, (self.obs_size, 0), value=1.0).unsqueeze(-2)
            )
        return TaskDynamicsHead(weights, z if self.form == "free" else None)


class TaskDynamicsHead(NamedTuple):
    net: Weights
    z: Tensor | None
    scales: Tensor | None = None  # [tasks, 1, inputs]

    def features(self, x: Tensor) -> Tensor:
        return self.net.features(beside(x, self.z) if self.scales is None else x * self.scales)

    def output(self, features: Tensor) -> tuple[Gaussian, Tensor]:
        out = self.net.output(features)
        mean, raw_variance, logit = out.split_with_sizes([out.shape[-1] // 2] * 2 + [1], dim=-1)
        return Gaussian(mean, raw_variance), logit

    def __call__(self, x: Tensor) -> tuple[Gaussian, Tensor]:
        return self.output(self.features(x))


class RewardHead(nn.Module):
    """Standardised (s, a, s' - s) -> a Gaussian over the reward. With c and phi blind to the task:

    shared: c.   weights: c + phi . A z.   goal: c - g(k |phi - A z|), g rising.   free: f(s, a, s', z).

    k lets some goals forgive more than others. Without it, the fit would explain a wide goal as a near one.

    c and phi are a linear map plus a network. Training penalises that nonlinear part, so whatever can be
    linear is, and holds in states beyond the logs.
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

    def at(self, z: Tensor, members: Members = ALL, net: Weights | None = None) -> "TaskRewardHead":
        head = TaskRewardHead(
            net or self.net.weights(members), self.linear[members, 0].clone(), z if self.form == "free" else None
        )
        if REWARD_FEATURES[self.form]:
            head = head._replace(task=(task := (z @ self.task_map[members])[:, :, None]))
        if self.form == "goal":
            k = (task * self.sharpness[members]).sum(-1, keepdim=True).tanh().exp()
            head = head._replace(
                goal=(k, self.knots[:-1].clone(), self.knots[1:].clone(), self.log_slopes[members].exp())
            )
        return head


class TaskRewardHead(NamedTuple):
    net: Weights
    linear: Tensor
    z: Tensor | None
    task: Tensor | None = None  # A z
    goal: tuple[Tensor, Tensor, Tensor, Tensor] | None = None  # k; and where g's pieces start and end, and their slopes

    def __call__(self, x: Tensor) -> tuple[Gaussian, Tensor]:
        """Also the nonlinear part of c and phi."""
        x = beside(x, self.z)
        out = self.net(x)
        raw_variance, nonlinear = out.split_with_sizes([1, out.shape[-1] - 1], dim=-1)
        rows = x.flatten(1, 2).expand(len(out), -1, -1)
        mean = torch.baddbmm(nonlinear.flatten(1, 2), rows, self.linear).view(nonlinear.shape)
        if self.task is not None:
            c, phi = mean.split_with_sizes([1, mean.shape[-1] - 1], dim=-1)
            mean = c + (self._goal(phi - self.task) if self.goal else (phi * self.task).sum(-1, keepdim=True))
        return Gaussian(mean, raw_variance), nonlinear

    def _goal(self, offset: Tensor) -> Tensor:
        assert self.goal
        k, starts, ends, slopes = self.goal
        distance = ((k * offset).square().sum(-1, keepdim=True) + 1e-6).sqrt()
        return -((distance.clamp(starts, ends) - starts).flatten(1, 2) @ slopes).view(distance.shape)


def beside(x: Tensor, z: Tensor | None) -> Tensor:
    if z is None:
        return x
    return side_by_side(x, z.unsqueeze(-2))


Draw = Callable[[Gaussian], Tensor]


class Outcome(NamedTuple):
    """Of each member."""

    next_obs: Tensor
    logit: Tensor  # [..., 1] of termination
    change: Gaussian  # standardised, and of the mirror image


class Fit(NamedTuple):
    """How well the ensemble's mean predicts real rows. The outputs are the observation's columns, then the reward."""

    errors: Tensor  # [tasks, rows, outputs] standardised. A reward of NaN, which was not given, has none
    variances: Tensor  # [tasks, rows, outputs] that the ensemble expects of those
    disagreement: Tensor  # [tasks, rows]


class Ensemble(NamedTuple):
    """The decoder in some tasks. It takes and gives the environment's own units, apart from its Gaussians."""

    domain: Domain
    dynamics: TaskDynamicsHead
    rewards: TaskRewardHead
    tasks: int
    motors: Tensor | None = None  # [tasks, action, action] from standardised commands to the actions that it knows
    mirror: tuple[Tensor, Tensor] | None = None  # [tasks, obs, obs] into the image that the model knows, and back
    residual: Residual | None = None
    disturbance: Tensor | None = None  # [observed] standardised, and added to every change

    def step(self, obs: Tensor, action: Tensor, draw: Draw | None = None, exogenous: Tensor | None = None) -> Outcome:
        """The step behind all planning and prediction. It takes the mean change of state, or the one that `draw` picks.

        `exogenous` inputs are those of the next state.
        """
        obs = self.mirrored(obs)
        change, logit = self._change(self.domain.inputs(obs, action, self.motors))
        next_obs = self.domain.advance(obs, action, draw(change) if draw else change.mean, exogenous)
        return Outcome(next_obs @ self.mirror[1] if self.mirror else next_obs, logit, change)

    def reward(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Gaussian:
        """Of a transition, real or predicted."""
        x = self.domain.inputs(self.mirrored(obs), action, self.motors)
        return self.rewards(self.domain.with_change(x, self.mirrored(next_obs - obs)))[0]

    def fit(self, rows: Transitions) -> Fit:
        """On rows [tasks or 1, rows]."""
        domain, obs, action, next_obs = self.domain, rows.obs[None], rows.action[None], rows.next_obs[None]
        x, difference = domain.inputs(self.mirrored(obs), action, self.motors), self.mirrored(next_obs - obs)
        change, reward = self._change(x)[0], self.rewards(domain.with_change(x, difference))[0]
        targets = domain.target(difference)[0], domain.reward(rows.reward[..., None])
        errors = [(target - part.mean.mean(0)) for part, target in zip((change, reward), targets, strict=True)]
        variances = [part.log_variance.exp().mean(0) + part.epistemic for part in (change, reward)]
        return Fit(side_by_side(*errors).nan_to_num(0), side_by_side(*variances), change.disagreement)

    def mirrored(self, obs: Tensor) -> Tensor:
        return obs @ self.mirror[0] if self.mirror else obs

    def _change(self, x: Tensor) -> tuple[Gaussian, Tensor]:
        features = self.dynamics.features(x)
        change, logit = self.dynamics.output(features)
        if residual := self.residual:
            change = Gaussian(residual.corrected(change.mean, x, features), change.raw_variance, residual.widening)
        return change if self.disturbance is None else change._replace(mean=change.mean + self.disturbance), logit


class WorldModel(nn.Module):
    interval_scale: Tensor
    band_scales: Tensor  # [steps] what that is to one step, these are to each step of a rollout

    def __init__(
        self,
        domain: Domain,
        structure: Structure,
        settings: ModelSettings,
        generator: torch.Generator,
        attends: bool = False,
    ) -> None:
        super().__init__()
        self.domain, self.structure, self.members = domain, structure, settings.members
        inputs, outputs, z_size = domain.obs_size + domain.action_size, domain.layout.observed, settings.z_size
        self.encoder = Encoder(domain, settings, generator, attends)
        sizes = [inputs, *[settings.width] * settings.depth, outputs]
        self.dynamics = DynamicsHead(
            structure.dynamics, self.members, sizes, z_size, generator, skip=settings.skip or not domain.layout.is_plain
        )
        self.rewards = RewardHead(structure.reward, self.members, inputs + outputs, z_size, generator)
        self.register_buffer("interval_scale", torch.ones(()))
        self.register_buffer("band_scales", torch.ones(BAND_STEPS))
        self.dynamics.net.reduced = self.rewards.net.reduced = settings.precision == "auto"

    def encode(self, context: Transitions) -> Tensor:
        return self.encoder(self.domain, context)

    def nets(self, members: Members = ALL, own: bool = False) -> tuple[Weights, Weights]:
        return self.dynamics.net.weights(members, own=own), self.rewards.net.weights(members, own=own)

    def at(
        self,
        z: Tensor,
        members: Members = ALL,
        guesses: Tensor | None = None,
        nets: tuple[Weights, Weights] | None = None,
    ) -> Ensemble:
        """`guesses` [members, tasks, z] are each member's own idea of z, which its dynamics go by. `nets` spares
        getting the weights ready again."""
        dynamics, rewards = nets or self.nets(members)
        own = z if guesses is None else guesses[members]
        heads = self.dynamics.at(own, members, dynamics), self.rewards.at(z, members, rewards)
        return Ensemble(self.domain, *heads, len(z))

    def gains(self, z: Tensor) -> Tensor:
        """[..., action] of the motors, where that is what z sets."""
        if self.structure.dynamics == "motors":
            return 1 + z @ self.dynamics.gain
        return z.new_ones(*z.shape[:-1], self.domain.action_size)


def trust_of(disagreement: Tensor, tolerated: Tensor | float) -> Tensor:
    """1 while the members disagree by no more than is `tolerated`, and then falling to 0."""
    return (-DISTRUST * (disagreement / tolerated - 1).relu()).exp()


def spread(members: Tensor) -> Tensor:
    """The variance over the first axis. `Tensor.var` is many times slower along a short leading axis."""
    return (members - members.mean(0)).square().mean(0)
