"""SiLU networks on many rows, through oneDNN's kernel that applies bias and activation within the product."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

Layer = tuple[Tensor, Tensor]  # weight [members, in, out], bias [members, 1, out]

# With narrower vectors the kernel is slower than a batched product.
AVAILABLE = hasattr(torch.ops.mkldnn, "_linear_pointwise") and torch.backends.cpu.get_cpu_capability() == "AVX512"
MIN_ROWS = 300  # for each member: a batched product needs fewer calls
CHUNK_BYTES = 820_000  # of a layer's output: it stays in cache, and the allocator reuses its pages


def pays(x: Tensor, weight: Tensor) -> bool:
    """The kernel has no derivative in either mode."""
    if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
        return False
    if not (AVAILABLE and x.is_cpu and x.shape[1] >= MIN_ROWS and weight.dtype == torch.float32):
        return False
    return torch.func.debug_unwrap(x) is x and forward_ad.unpack_dual(x).tangent is None  # under no transform


class Network:
    """Its weights are laid out for the kernel once. Every layer runs in the precision of the first."""

    def __init__(self, hidden: Sequence[Layer], last: Layer) -> None:
        self.dtype, self.width = hidden[0][0].dtype, hidden[-1][0].shape[-1]
        layers = [*((*layer, "swish") for layer in hidden), (last[0].to(self.dtype), last[1].to(self.dtype), "none")]
        self.members = [
            [(_packed(weight[member]), bias[member, 0], activation) for weight, bias, activation in layers]
            for member in range(len(last[0]))
        ]

    def __call__(self, x: Tensor, depth: int | None = None) -> Tensor:
        """[members or 1, rows, in] -> [members, rows, out] in float32, through the first `depth` layers or all."""
        pieces, outputs = -(-x.shape[1] * self.width * self.dtype.itemsize // CHUNK_BYTES), []
        for rows, layers in zip(x.to(self.dtype).expand(len(self.members), -1, -1), self.members, strict=True):
            for chunk in rows.chunk(pieces):
                for weight, bias, activation in layers[:depth]:
                    chunk = torch.ops.mkldnn._linear_pointwise.default(chunk, weight, bias, activation, [], "")
                outputs.append(chunk)
        return torch.cat(outputs).float().view(len(self.members), x.shape[1], -1)


def _packed(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach().T, 1024)
