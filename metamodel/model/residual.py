"""What a context adds to the ensemble beyond z and the motors. With f a member's standardised change of state,

    change = gate(x) (f + features(x) W - share f) + (1 - gate(x)) (f + distrust (far(x) - f))

where x is the standardised observation and action. Where `share` is above 0, W holds that share of a linear model,
which takes the network's place. The gate is 1 where the context has been and closes beyond it, so that what was fitted
to one gait leaves the others alone. But where linear models suit the logs, a network that has proved worse than one is
no guide there either.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Region(NamedTuple):
    """Where a context has been: x `whitening` + `offset` has its rows round the origin, and nearly all within 1."""

    whitening: Tensor  # [x, x]
    offset: Tensor  # [1, x]
    frequencies: Tensor  # [x + 1, waves] of random Fourier features (Rahimi and Recht, 2007)

    def locate(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The gate [..., 1], and the features [..., x + 1 + waves]."""
        inside = x @ self.whitening + self.offset
        gate = (2 - inside.square().sum(-1, keepdim=True)).clamp(0, 1)
        waves = (F.pad(inside, (0, 1), value=1.0) @ self.frequencies).sin()
        return gate, torch.cat([F.pad(x, (0, 1), value=1.0), waves], dim=-1)


class Residual(NamedTuple):
    """Of one task, or stacked on a first axis of tasks."""

    whitening: Tensor  # these three are a `Region`
    offset: Tensor
    frequencies: Tensor
    weights: Tensor  # [features, obs] W
    share: Tensor  # [1, obs]
    covariance: Tensor  # [features, features] W's posterior, for noise of variance 1
    noise: Tensor  # [1, obs] that noise's variance
    missed: Tensor  # [1, obs] the mean square of the correction, which is what a closed gate may leave out
    widening: Tensor  # [1, obs] added to the log variance of the ensemble's noise
    persistence: Tensor  # [1, obs] the correlation of one step's error with the next one's
    far: Tensor  # [x + 1, obs] a linear model of the task
    distrust: Tensor  # [1, obs] how far that replaces the network beyond the gate

    @staticmethod
    def stack(residuals: Sequence["Residual | None"]) -> "Residual | None":
        if not (some := next(filter(None, residuals), None)):
            return None
        nothing = Residual(*map(torch.zeros_like, some))
        return Residual(*map(torch.stack, zip(*(each or nothing for each in residuals), strict=True)))

    def correct(self, x: Tensor, mean: Tensor, with_variance: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        """The corrected mean; the noise's widening, which narrows it within the gate alone; and its own variance."""
        gate, features = Region(*self[:3]).locate(x)
        near = torch.addcmul(mean + features @ self.weights, self.share, mean, value=-1)
        mean = mean.lerp(features[..., : self.far.shape[-2]] @ self.far, self.distrust).lerp(near, gate)
        widening = torch.maximum(self.widening, gate * self.widening)
        if not with_variance:
            return mean, widening, None
        leverage = ((features[0] @ self.covariance) * features[0]).sum(-1, keepdim=True).clamp(min=0)
        return mean, widening, self.missed.lerp(leverage * self.noise, gate[0])
