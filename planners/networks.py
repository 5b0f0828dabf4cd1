"""Network parts shared by the actor-critic and by models."""

from functools import cache
from itertools import pairwise
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from . import fused

Layers = list[tuple[Tensor, Tensor]]
ALL = slice(None)
CLIP = 10.0  # standard deviations


@cache
def fast_dtype(device_type: str) -> torch.dtype:
    """bfloat16 where the hardware multiplies it natively; emulated, it is slower than float32."""
    if device_type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device_type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


class Weights(NamedTuple):
    """A `StackedMLP` ready to run on [members or 1, rows, in]. On few rows, getting it ready is much of the work."""

    hidden: Layers
    last: tuple[Tensor, Tensor]
    layer_norm: bool
    smooth: bool

    def copy(self) -> "Weights":
        """Without gradients, and no longer views of one vector."""
        *hidden, last = ((weight.detach().clone(), bias.detach().clone()) for weight, bias in (*self.hidden, self.last))
        return self._replace(hidden=hidden, last=last)

    def gained(self, gain: Tensor) -> "Weights":
        """With the last hidden layer multiplied by one task's gain [members, 1, 1, width]."""
        return self._replace(last=(self.last[0] * gain[:, 0].mT, self.last[1]))

    def run(self, x: Tensor) -> Tensor:
        if self._fuses(x):
            return fused.run(self._cast(x), self.hidden, self.last)
        return affine(self.features(x), *self.last)

    def scaled_run(self, x: Tensor, gain: Tensor, rows: tuple[int, ...]) -> Tensor:
        """With a gain for each task, on rows that come as [tasks or 1, rows]."""
        return affine((self.features(x).unflatten(1, rows) * gain).flatten(1, 2), *self.last)

    def features(self, x: Tensor) -> Tensor:
        """The last hidden layer."""
        if self._fuses(x):
            return fused.run(self._cast(x), self.hidden)
        x = self._cast(x)
        for index, (weight, bias) in enumerate(self.hidden):
            x = torch.baddbmm(bias, x, weight)
            x = F.layer_norm(x, x.shape[-1:]) if self.layer_norm and index == 0 else x
            x = F.silu(x) if self.smooth else x.relu_()
        return x if x.dtype == self.last[0].dtype else x.to(self.last[0].dtype)

    def _fuses(self, x: Tensor) -> bool:
        return self.smooth and not self.layer_norm and fused.pays(x, self.last[0])

    def _cast(self, x: Tensor) -> Tensor:
        first = self.hidden[0][0]
        x = x if x.dtype == first.dtype else x.to(first.dtype)
        return x if x.shape[0] == first.shape[0] else x.expand(first.shape[0], -1, -1)


class StackedMLP(nn.Module):
    """`count` independent networks (ReLU, or SiLU if `smooth`), evaluated in one batched product a layer.

    All weights lie in one flat parameter, so an optimiser step is a few operations whatever the depth.
    With `reduced`, hidden layers run in `fast_dtype`. The weights are kept in float32, and so is what comes out.
    """

    def __init__(
        self,
        count: int,
        sizes: list[int],
        generator: torch.Generator,
        layer_norm: bool = False,
        smooth: bool = False,
        reduced: bool = False,
    ) -> None:
        super().__init__()
        self.layer_norm, self.smooth, self.reduced = layer_norm, smooth, reduced
        self.shapes = [(count, rows, fan_out) for fan_in, fan_out in pairwise(sizes) for rows in (fan_in, 1)]
        self.lengths = [prod(shape) for shape in self.shapes]
        self.flat = nn.Parameter(torch.zeros(sum(self.lengths)))
        for index, (weight, _) in enumerate(self.layers(self.flat.detach())):
            bound = (3 / weight.shape[1]) ** 0.5 * (0.1 if index == len(sizes) - 2 else 1)
            weight.uniform_(-bound, bound, generator=generator)

    def layers(self, flat: Tensor) -> Layers:
        """(weight [count, in, out], bias [count, 1, out]) views of a vector shaped like `self.flat`."""
        parts = [part.view(shape) for part, shape in zip(flat.split_with_sizes(self.lengths), self.shapes, strict=True)]
        return list(zip(parts[::2], parts[1::2], strict=True))

    def weights(self, members: slice = ALL) -> Weights:
        layers = self.layers(self.flat)
        if members != ALL:
            layers = [(weight[members], bias[members]) for weight, bias in layers]
        *hidden, last = layers
        if self.reduced and (dtype := fast_dtype(self.flat.device.type)) != self.flat.dtype:
            hidden = [(weight.to(dtype), bias.to(dtype)) for weight, bias in hidden]
        return Weights(hidden, last, self.layer_norm, self.smooth)

    def forward(self, x: Tensor, gain: Tensor | None = None) -> Tensor:
        """[members or 1, *rows, in] -> [members, *rows, out].

        `gain` [members, tasks, 1, width] multiplies the last hidden layer of rows [tasks or 1, rows].
        """
        weights, rows, x = self.weights(), x.shape[1:-1], x.flatten(1, -2)
        if gain is None or gain.shape[1] == 1:
            return (weights if gain is None else weights.gained(gain)).run(x).unflatten(1, rows)
        return weights.scaled_run(x, gain, rows).unflatten(1, (gain.shape[1], rows[1]))


def affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if weight.shape[-1] == 1:  # batched products are slow with one column
        return (x * weight.mT).sum(-1, keepdim=True) + bias
    return torch.baddbmm(bias, x, weight)


class Scaler(nn.Module):
    """Standardises columns. A constant column keeps its scale."""

    mean: Tensor
    std: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("std", torch.ones(size))

    def fit(self, rows: Tensor) -> None:
        std, mean = torch.std_mean(rows.double(), dim=0, correction=0)
        self.mean.copy_(mean)
        self.std.copy_(torch.where(std > 1e-6 * mean.abs() + 1e-30, std, 1.0))

    def span(self, low: Tensor, high: Tensor) -> None:
        """Map [low, high] to [-1, 1]."""
        self.mean.copy_((high + low) / 2)
        self.std.copy_(torch.where(high > low, (high - low) / 2, 1.0))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std

    def clipped(self, x: Tensor) -> Tensor:
        """For a network's input, where one wild value must not swamp the rest."""
        return self(x).clamp(-CLIP, CLIP)

    def restore(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.mean, x, self.std)
