"""Weights in the layouts that the C products read, which `_products.c` describes."""

import torch
from torch import Tensor
from torch.nn import functional as F

from . import native
from .cpu import has_native_bfloat16, widest_vectors
from .quantized import Matrix, Quantized

_HALF_SUBNORMAL_ROUNDING = 2.0**-25
_OUTPUTS_AND_DEPTH_TOGETHER = {torch.float32: (16, 1), torch.bfloat16: (32, 2)}
_FORMATS = {torch.int8: 0, torch.uint8: 1, torch.float16: 2, torch.bfloat16: 2, torch.float32: 3}
"""As `_products.h` numbers them. uint8 holds FP8."""
_FP8_GAIN = 256
"""The C products read an FP8 weight as its value over this."""


def fits_in_half(weight: Tensor) -> bool:
    """Whether a float32 weight on the CPU was 16 bits wide to begin with, as most published ones
    were.
    """
    return weight.is_cpu and weight.dtype is torch.float32 and _survives_half(weight)


def _survives_half(weight: Tensor) -> bool:
    pieces = weight.flatten(0, -2).split(4096)
    return all(
        (rows.half().float() - rows).abs().max() <= _HALF_SUBNORMAL_ROUNDING for rows in pieces
    )


def _values(matrix: Matrix) -> Tensor:
    return matrix.values if isinstance(matrix, Quantized) else matrix


def operand_dtype(dtype: torch.dtype, *matrices: Matrix) -> torch.dtype:
    """What the C products must be given for activations of `dtype`: float32, unless they can
    multiply in bfloat16.
    """
    in_pairs = all(
        each.dtype is not torch.uint8 and each.shape[-1] % 2 == 0 for each in map(_values, matrices)
    )
    return dtype if in_pairs and has_native_bfloat16() else torch.float32


class Panels:
    """Matrices [..., outputs, depth] of a layer in `dtype`, whose C product takes and gives
    `operands`.
    """

    def __init__(
        self, matrix: Matrix, dtype: torch.dtype, operands: torch.dtype, bias: Tensor | None = None
    ) -> None:
        values, scales = matrix if isinstance(matrix, Quantized) else (matrix, None)
        if scales is None and operands is torch.float32:
            values = values.half() if _survives_half(values) else values.float()
        self.dtype = dtype
        self.operands = operands
        self.bias = bias
        self.outputs, self.depth = values.shape[-2:]

        width, deep = _OUTPUTS_AND_DEPTH_TOGETHER[operands]
        padding = (0, -self.outputs % width)
        blocks = F.pad(values, (0, 0, *padding)).unflatten(-2, (-1, width))
        self._values = blocks.unflatten(-1, (-1, deep)).transpose(-3, -2).contiguous()
        self._gain = _FP8_GAIN if values.dtype is torch.uint8 else 1
        self._scales = None if scales is None else F.pad(scales * self._gain, padding)
        self._offsets = None if bias is None else F.pad(bias.float(), padding)

        addresses = [
            0 if each is None else each.data_ptr()
            for each in (self._values, self._scales, self._offsets)
        ]
        self.mix_arguments = *addresses[:2], _FORMATS[values.dtype]
        self.arguments = (
            *addresses,
            self.depth,
            self.outputs,
            _FORMATS[values.dtype],
            operands is native.NARROW,
        )
        """What the C `product` needs to know of them."""

    @staticmethod
    def can_multiply(weight: Tensor) -> bool:
        """Whether the C products take rows with the dtype and device of `weight`."""
        return native.takes(weight) and widest_vectors().startswith("AVX")

    def unpacked(self) -> Tensor:
        values = self._values.transpose(-3, -2).flatten(-2).flatten(-3, -2)
        if self._scales is not None:
            values = Quantized(values, self._scales / self._gain).restored(self.dtype)
        return values.to(self.dtype)[..., : self.outputs, :]
