"""Network parts shared by the actor-critic and by models."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, pairwise
from math import prod

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional as F

Layers = list[tuple[Tensor, Tensor]]
Members = slice | list[int]
ALL = slice(None)
CLIP = 10.0  # standard deviations
# For each member. On fewer rows, products in bfloat16 and fused layers cost more to call than they save.
MANY_ROWS, FUSED_ROWS = 128, 192
_may_reduce = ContextVar("may_reduce", default=True)


@cache
def fast_dtype(device_type: str) -> torch.dtype:
    """bfloat16 where the hardware multiplies it natively; emulated, it is slower than float32."""
    if device_type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        # The query is private to torch. Without it, float32 is right everywhere.
        native = device_type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
    return torch.bfloat16 if native else torch.float32


_native_dtype = fast_dtype  # whatever a benchmark puts in its place


@contextmanager
def in_float32() -> Iterator[None]:
    """For finite differences, which the rounding of bfloat16 would swamp; and for passes whose number of rows is
    always another, since the fast kernels keep megabytes for each shape that they have met."""
    token = _may_reduce.set(False)
    try:
        yield
    finally:
        _may_reduce.reset(token)


@dataclass(eq=False)
class Weights:
    """A `StackedMLP` ready to run. On few rows, getting it ready is much of the work."""

    hidden: Layers
    last: tuple[Tensor, Tensor]
    layer_norm: bool
    smooth: bool
    reduced: Layers | None = None
    """The hidden layers in a narrower type, for many rows."""
    gain: Tensor | None = None
    skip: bool = False
    many_rows: int = MANY_ROWS

    def with_gain(self, gain: Tensor) -> "Weights":
        """Each task's gain [members, tasks, 1, width] multiplies the last hidden layer of rows [tasks or 1, rows]."""
        if gain.shape[1] == 1:
            return replace(self, last=(self.last[0] * gain[:, 0].mT, self.last[1]))
        return replace(self, gain=gain)

    def with_bias(self, bias: Tensor) -> "Weights":
        """[members, rows, width] is added in the first layer."""

        def added(layers: Layers) -> Layers:
            return [(layers[0][0], layers[0][1] + bias.to(layers[0][1])), *layers[1:]]

        return replace(self, hidden=added(self.hidden), reduced=self.reduced and added(self.reduced))

    def __call__(self, x: Tensor) -> Tensor:
        """[members or 1, *rows, in] -> [members, *rows, out]"""
        return self.output(self.features(x))

    def features(self, x: Tensor) -> Tensor:
        """[members, *rows, width] what the last layer is given."""
        return self._features(x) if x.ndim == 3 else self._features(x.flatten(1, -2)).unflatten(1, x.shape[1:-1])

    def output(self, features: Tensor) -> Tensor:
        features = features if self.gain is None else features * self.gain
        if features.ndim == 3:
            return self._output(features)
        return self._output(features.flatten(1, -2)).unflatten(1, features.shape[1:-1])

    def _features(self, given: Tensor) -> Tensor:
        layers, dtype = self.hidden, self.last[0].dtype
        if self.reduced and _has_rows(given, self.many_rows) and _may_reduce.get():
            layers = self.reduced
        first = layers[0][0]
        x = given if given.dtype == first.dtype else given.to(first.dtype)
        if x.shape[0] != first.shape[0]:
            x, given = x.expand(first.shape[0], -1, -1), given.expand(first.shape[0], -1, -1)
        if self.smooth and not self.layer_norm and _may_fuse(x, layers):
            features, width = x.new_empty(*x.shape[:2], self.last[0].shape[1], dtype=dtype), layers[-1][0].shape[2]
            _fused(x, layers, "swish", features[..., :width])
            if self.skip:
                features[..., width:] = given
            return features
        for index, (weight, bias) in enumerate(layers):
            x = torch.baddbmm(bias, x, weight)
            x = F.layer_norm(x, x.shape[-1:]) if self.layer_norm and index == 0 else x
            x = F.silu(x, inplace=not x.requires_grad) if self.smooth else x.relu_()
        x = x if x.dtype == dtype else x.to(dtype)
        return torch.cat([x, given], dim=-1) if self.skip else x

    def _output(self, x: Tensor) -> Tensor:
        weight, bias = self.last
        if _may_fuse(x, [self.last]):
            return _fused(x, [self.last], "none", x.new_empty(*x.shape[:2], weight.shape[2]))
        return torch.baddbmm(bias, x, weight)


def _has_rows(x: Tensor, least: int) -> bool:
    """An exported program takes any number of rows, and must not depend on this CPU."""
    return not torch.compiler.is_compiling() and x.shape[1] >= least


def _may_fuse(x: Tensor, layers: Layers) -> bool:
    """The fused kernel has no derivative, takes no part in `vmap`, and has one bias for all rows."""
    return (
        _has_rows(x, FUSED_ROWS)
        and _may_reduce.get()
        and x.is_cpu
        and x.dtype in _fused_dtypes()
        and all(bias.shape[1] == 1 for _, bias in layers)
        and all(map(_is_plain, chain([x], *layers)))
    )


def _is_plain(x: Tensor) -> bool:
    is_recorded = x.requires_grad and torch.is_grad_enabled()
    return not is_recorded and torch.func.debug_unwrap(x) is x and forward_ad.unpack_dual(x).tangent is None


@cache
def _fused_dtypes() -> set[torch.dtype]:
    """The kernel is private to torch, whose compiler calls it. Without it, the plain product gives the same."""
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return {torch.float32, _native_dtype("cpu")} if is_x86 and hasattr(torch.ops.mkldnn, "_linear_pointwise") else set()


def _fused(x: Tensor, layers: Layers, activation: str, out: Tensor) -> Tensor:
    """By oneDNN, with the bias and the activation in the product's own pass. On AMD's CPUs it is twice as fast."""
    for member, rows in enumerate(x):
        for weight, bias in layers:
            rows = torch.ops.mkldnn._linear_pointwise(rows, weight[member].T, bias[member, 0], activation, [], "")
        out[member] = rows
    return out


class StackedMLP(nn.Module):
    """`count` independent networks (ReLU, or SiLU if `smooth`), evaluated in one batched product a layer.

    All weights lie in one flat parameter, so an optimiser step is a few operations whatever the depth.
    With `reduced`, hidden layers run in `fast_dtype` on many rows. The weights and what comes out stay in float32.
    With `skip`, the last layer is given the inputs too, so that what is linear need not pass the hidden layers.
    """

    def __init__(
        self,
        count: int,
        sizes: list[int],
        generator: torch.Generator,
        layer_norm: bool = False,
        smooth: bool = False,
        reduced: bool = False,
        skip: bool = False,
    ) -> None:
        super().__init__()
        self.layer_norm, self.smooth, self.reduced, self.skip = layer_norm, smooth, reduced, skip
        self.shapes = [(count, rows, fan_out) for fan_in, fan_out in pairwise(sizes) for rows in (fan_in, 1)]
        if skip:
            self.shapes[-2] = (count, sizes[-2] + sizes[0], sizes[-1])
        self.lengths = [prod(shape) for shape in self.shapes]
        self.flat = nn.Parameter(torch.zeros(sum(self.lengths)))
        for index, (weight, _) in enumerate(self.layers(self.flat.detach())):
            bound = (3 / weight.shape[1]) ** 0.5 * (0.1 if index == len(sizes) - 2 else 1)
            weight.uniform_(-bound, bound, generator=generator)

    def layers(self, flat: Tensor) -> Layers:
        """(weight [count, in, out], bias [count, 1, out]) views of a vector shaped like `self.flat`."""
        parts = [part.view(shape) for part, shape in zip(flat.split_with_sizes(self.lengths), self.shapes, strict=True)]
        return list(zip(parts[::2], parts[1::2], strict=True))

    def add_inputs(self, place: int, count: int) -> None:
        """With no weight, before the input at `place`."""
        first = self.layers(self.flat.detach())[0][0]
        wider = torch.cat([first[:, :place], first.new_zeros(len(first), count, first.shape[2]), first[:, place:]], 1)
        self.flat = nn.Parameter(torch.cat([wider.flatten(), self.flat[first.numel() :]]), self.flat.requires_grad)
        self.shapes[0], self.lengths[0] = (len(wider), wider.shape[1], wider.shape[2]), wider.numel()

    def weights(
        self, members: Members = ALL, flat: Tensor | None = None, own: bool = False, reduced: bool = False
    ) -> Weights:
        """Views of its parameter, or of another vector of that shape.

        With `own` they are copies, since `torch.export` cannot save views. `reduced` turns that on for this once.
        """
        layers = self.layers(self.flat if flat is None else flat)
        if members != ALL:
            layers = [(weight[members], bias[members]) for weight, bias in layers]
        if own:
            layers = [(weight.clone(), bias.clone()) for weight, bias in layers]
        (*hidden, last), narrow, dtype = layers, None, fast_dtype(self.flat.device.type)
        if (reduced or self.reduced) and self.flat.dtype == torch.float32 != dtype:
            narrow = [(weight.to(dtype), bias.to(dtype)) for weight, bias in hidden]
        return Weights(hidden, last, self.layer_norm, self.smooth, narrow, skip=self.skip)

    def forward(self, x: Tensor) -> Tensor:
        return self.weights()(x)


def unless_identity(maps: Tensor | None) -> Tensor | None:
    """Spares a small step a product."""
    return None if maps is None or (maps == torch.eye(maps.shape[-1]).to(maps)).all() else maps.contiguous()


class Scaler(nn.Module):
    """Standardises columns, after `mixing` [size, size] them if that is given. A constant column keeps its scale."""

    mean: Tensor
    std: Tensor
    mixing: Tensor | None

    def __init__(self, size: int, mixing: Tensor | None = None) -> None:
        super().__init__()
        self.register_buffer("mixing", mixing, persistent=False)
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("std", torch.ones(size))

    def fit(self, rows: Tensor) -> None:
        std, mean = torch.std_mean(self._mixed(rows).double(), dim=0, correction=0)
        self.mean.copy_(mean)
        self.std.copy_(torch.where(std > 1e-6 * mean.abs() + 1e-30, std, 1.0))

    def span(self, low: Tensor, high: Tensor) -> None:
        """Map [low, high] to [-1, 1]."""
        self.mean.copy_((high + low) / 2)
        self.std.copy_(torch.where(high > low, (high - low) / 2, 1.0))

    def forward(self, x: Tensor) -> Tensor:
        return (self._mixed(x) - self.mean) / self.std

    def clipped(self, x: Tensor) -> Tensor:
        """For a network's input, where one wild value must not swamp the rest."""
        return self.forward(x).clamp(-CLIP, CLIP)

    def restore(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.mean, x, self.std)

    def _mixed(self, x: Tensor) -> Tensor:
        return x if self.mixing is None else x @ self.mixing
