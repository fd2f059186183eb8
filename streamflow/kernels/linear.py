"""Matrix products against a constant weight, laid out once for the device.

The CPU layouts use private torch operators. Each is tried on the real weight, and dropped if this build lacks it.
"""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from . import native
from .choice import fusable
from .cpu import widest_vectors

Product = Callable[[Tensor], Tensor]

_HALF_SUBNORMAL_ROUNDING = 2.0**-25
_TYPICAL_ROWS = 16
_PANEL = 16


def pack_linear(weight: Tensor, bias: Tensor | None = None) -> Product:
    """`x -> x @ weight.T + bias`, in the weight's dtype."""
    if weight.device.type == "cpu":
        for pack in (_half_panels, _half_storage, _onednn):
            with contextlib.suppress(RuntimeError, AttributeError):
                if product := pack(weight, bias):
                    product(weight[:1])
                    return product
    return lambda x: F.linear(x, weight, bias)


def fits_in_half(weight: Tensor) -> bool:
    """Whether a float32 weight on the CPU was 16 bits wide to begin with, as most published ones were."""
    if not (weight.is_cpu and weight.dtype == torch.float32):
        return False
    return all((rows.half().float() - rows).abs().max() <= _HALF_SUBNORMAL_ROUNDING for rows in weight.split(4096))


def to_panels(weight: Tensor) -> Tensor:
    """[..., outputs, depth] in the layout that the C products read."""
    padded = F.pad(weight.half(), (0, 0, 0, -weight.shape[-2] % _PANEL))
    return padded.unflatten(-2, (-1, _PANEL)).mT.contiguous()


def from_panels(panels: Tensor, outputs: int) -> Tensor:
    return panels.mT.flatten(-3, -2)[..., :outputs, :].float()


def _half_panels(weight: Tensor, bias: Tensor | None) -> Product | None:
    """As `_half_storage`, but cheaper to call. It has only AVX2, so a CPU with wider vectors is left to that one."""
    if not (widest_vectors() == "AVX2" and native.takes(weight) and fits_in_half(weight)):
        return None
    (outputs, depth), panels = weight.shape, to_panels(weight)
    padded_bias = None if bias is None else F.pad(bias, (0, -outputs % _PANEL))

    @fusable
    def half_product(x: Tensor) -> Tensor:
        *leading, given = x.shape
        if not (native.takes(x) and given == depth):
            return F.linear(x, from_panels(panels, outputs), bias)
        x, out = x.contiguous(), torch.empty(*leading, outputs)
        constants = panels.data_ptr(), 0 if padded_bias is None else padded_bias.data_ptr()
        native.kernels.product(out.data_ptr(), x.data_ptr(), *constants, x.numel() // depth, depth, outputs)
        return out

    return half_product


def _half_storage(weight: Tensor, bias: Tensor | None) -> Product | None:
    """Float32 arithmetic on 16-bit weights. Decoding is bound by memory traffic, and this halves it."""
    if not fits_in_half(weight):
        return None
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    multiply = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda x: multiply(x, packed)


def _onednn(weight: Tensor, bias: Tensor | None) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: multiply(x, packed, bias, "none", [], "")
