"""A product together with the norm before it, and the activation and the residual sum after it.

On a GPU that is one launch.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from . import choice, operands
from .choice import fusable
from .operands import MAX_FEW_ROWS, MAX_VECTOR_ROWS, Activation, Fusion
from .quantized import Matrix, Quantized, maybe_dequantize
from .rowwise import gated_silu, rms_norm

_MAX_SMALL_BYTES = 32 << 20


def before_product(x: Tensor, fusion: Fusion) -> Tensor:
    return rms_norm(x, *fusion.norm) if fusion.norm else x


def after_product(product: Tensor, fusion: Fusion) -> Tensor:
    """May write to `product`."""
    out = activate(product, fusion.activation)
    if fusion.residual is None:
        return out
    if fusion.scale is None:
        return out.add_(fusion.residual)
    return fusion.residual.addcmul(out, fusion.scale)


def activate(x: Tensor, activation: Activation | None) -> Tensor:
    if activation == "gated_silu":
        return gated_silu(x)
    return F.gelu(x) if activation == "gelu" else x


def beats_cublas(x: Tensor, matrix: Matrix) -> bool:
    """Whether `fused_product` should take less time than cuBLAS and the launches around it."""
    if choice.active.fused != "triton":
        return False
    # cuBLAS would need a widened copy of the one, and keeps the other off the tensor cores.
    if not isinstance(matrix, Tensor) or x.dtype is torch.float32:
        return True
    # A launch costs as much as reading a few megabytes, which beside a large matrix is little.
    max_rows = MAX_FEW_ROWS if matrix.nbytes <= _MAX_SMALL_BYTES else MAX_VECTOR_ROWS
    return x.shape[:-1].numel() <= max_rows


def multiplies_in_fp8(x: Tensor, matrix: Matrix) -> bool:
    """Whether to round the rows to FP8 too. Few rows would lose precision and gain no time."""
    return (
        choice.active.fused == "triton"
        and isinstance(matrix, Quantized)
        and matrix.values.dtype is torch.uint8
        and x.dtype is torch.bfloat16
        and x.shape[:-1].numel() > MAX_FEW_ROWS
        and operands.has_fp8_cores(x.device)
    )


def round_to_fp8(x: Tensor) -> Tensor:
    """Rounds to eight bits with a scale for each row, and keeps the dtype."""
    return Quantized.of(x, "fp8").dequantize(x.dtype)


@fusable
def fused_product(
    x: Tensor, matrix: Matrix, bias: Tensor | None, fusion: Fusion, in_fp8: bool
) -> Tensor:
    x = before_product(x, fusion)
    if in_fp8:
        x = round_to_fp8(x)
    return after_product(F.linear(x, maybe_dequantize(matrix, x.dtype), bias), fusion)
