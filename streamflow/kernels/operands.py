"""What the fused operations take. Both their plain forms and their Triton kernels import this."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .quantized import Matrix

Activation = Literal["gated_silu", "gelu"]

MAX_VECTOR_ROWS = 2
"""Up to this many rows are multiplied one at a time, without tensor cores."""
MAX_FEW_ROWS = 64
"""Up to this many rows, a product is bound by reading its weights."""
MAX_UNGROUPED_ROWS = 4
"""So few rows seldom share an expert, so grouping them would save no reading."""


class Norm(NamedTuple):
    """An RMS norm's parameters."""

    weight: Tensor
    eps: float


class Fusion(NamedTuple):
    """Describes `residual + scale * activation(product(norm(x)))`. Any part may be missing."""

    norm: Norm | None = None
    activation: Activation | None = None
    scale: Tensor | None = None
    """[outputs]. It needs a `residual`."""
    residual: Tensor | None = None


class Projection(NamedTuple):
    """A QKV product, with what makes queries and keys of it."""

    heads: Tensor
    """[rows, heads, size]: the queries, then the keys, then as many values."""
    queries: int
    cos: Tensor
    sin: Tensor
    query_weight: Tensor | None = None
    key_weight: Tensor | None = None
    eps: float = 0.0


class ExpertStack(NamedTuple):
    """The routed experts' weights, then those of the shared expert's pieces."""

    gate_up: Matrix
    down: Matrix
    routed: int
    shared: int
    chosen: int
    """How many of the routed experts a row takes."""
    renormalise: bool


class CausalFilter(NamedTuple):
    """A convolution's constants. Tensors that it takes and gives are [batch, time, channels]."""

    convolve: Callable[[Tensor], Tensor]
    """The convolution alone, with no padding."""
    weight: Tensor | None
    """[outputs, taps, channels of a group], for the GPU's kernel."""
    bias: Tensor
    dilation: int
    upsampling: int
    """Each step's outputs are this many steps, side by side."""
    lag: int
    """How many of a stream's first inputs count as zeros."""
    snake: tuple[Tensor, Tensor] | None
    """The frequency and the gain of a snake on the result."""
    keeps_sum: bool
    """Whether the result from before the snake is wanted too."""


def has_fp8_cores(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    properties = torch.cuda.get_device_properties(device)
    return (properties.major, properties.minor) >= (8, 9)
