"""SiLU networks on many rows, through oneDNN's kernel that applies bias and activation within the product."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

Layer = tuple[Tensor, Tensor]  # weight [members, in, out], bias [members, 1, out]

# With narrower vectors the kernel is slower than a batched product.
AVAILABLE = hasattr(torch.ops.mkldnn, "_linear_pointwise") and torch.backends.cpu.get_cpu_capability() == "AVX512"
MIN_ROWS = 300  # for each member: a call costs 15 microseconds, and a batched product needs fewer calls
CHUNK_BYTES = 820_000  # of a layer's output: it stays in cache, and the allocator reuses its pages


def pays(x: Tensor, weight: Tensor) -> bool:
    """The kernel has no derivative in either mode, and an exported program must not depend on it."""
    if torch.compiler.is_compiling() or (torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)):
        return False
    if not (AVAILABLE and x.is_cpu and x.shape[1] >= MIN_ROWS and weight.dtype == torch.float32):
        return False
    return torch.func.debug_unwrap(x) is x and forward_ad.unpack_dual(x).tangent is None  # under no transform


def run(x: Tensor, hidden: list[Layer], last: Layer | None = None) -> Tensor:
    """[members, rows, in] -> [members, rows, out] in float32. Every layer runs in the precision of `x`."""
    layers = [(layer, "swish") for layer in hidden]
    if last:
        layers.append(((last[0].to(x.dtype), last[1].to(x.dtype)), "none"))
    out = x.new_empty(*x.shape[:2], (last or hidden[-1])[0].shape[-1], dtype=torch.float32)
    pieces = -(-x.shape[1] * hidden[-1][0].shape[-1] * x.itemsize // CHUNK_BYTES)
    for member in range(len(x)):
        for chunk, into in zip(x[member].chunk(pieces), out[member].chunk(pieces), strict=True):
            for layer, activation in layers:
                chunk = _linear(chunk, layer, member, activation)
            into.copy_(chunk)
    return out


def _linear(x: Tensor, layer: Layer, member: int, activation: str) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, layer[0][member].T, layer[1][member, 0], activation, [], "")
