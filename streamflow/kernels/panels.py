"""Weights in the layouts that the C products read, which `_products.c` describes."""

import torch
from torch import Tensor
from torch.nn import functional as F

from . import native
from .cpu import has_matrix_unit, has_native_bfloat16, widest_vectors
from .quantized import Matrix, Quantized

_HALF_SUBNORMAL_ROUNDING = 2.0**-25
_OUTPUTS_AND_DEPTH_TOGETHER = {torch.float32: (16, 1), torch.bfloat16: (32, 2)}


def fits_in_half(weight: Tensor) -> bool:
    """Whether a float32 weight on the CPU was 16 bits wide to begin with, as most published ones were."""
    if not (weight.is_cpu and weight.dtype == torch.float32):
        return False
    pieces = weight.flatten(0, -2).split(4096)
    return all((rows.half().float() - rows).abs().max() <= _HALF_SUBNORMAL_ROUNDING for rows in pieces)


class Panels:
    """Matrices [..., outputs, depth], for activations of `dtype`."""

    def __init__(self, matrix: Matrix, dtype: torch.dtype, bias: Tensor | None = None) -> None:
        values, scales = matrix if isinstance(matrix, Quantized) else (matrix, None)
        if fits_in_half(values):
            values = values.half()
        (*_, self.outputs, self.depth), (width, deep) = values.shape, _OUTPUTS_AND_DEPTH_TOGETHER[dtype]
        self.dtype, self.bias, padding = dtype, bias, (0, -self.outputs % width)
        blocks = F.pad(values, (0, 0, *padding)).unflatten(-2, (-1, width))
        self._values = blocks.unflatten(-1, (-1, deep)).transpose(-3, -2).contiguous()
        self._scales, self._offsets = (None if v is None else F.pad(v.float(), padding) for v in (scales, bias))
        addresses = [0 if each is None else each.data_ptr() for each in (self._values, self._scales, self._offsets)]
        self.addresses = addresses[:2]
        self.arguments = *addresses, self.depth, self.outputs, values.itemsize, dtype is native.NARROW
        """What the C `product` needs to know of them."""

    @staticmethod
    def are_fastest(dtype: torch.dtype) -> bool:
        """The C products use no matrix unit, so torch's libraries are left to."""
        return not (dtype is torch.bfloat16 and has_matrix_unit())

    @staticmethod
    def can_multiply(x: Tensor, depth: int) -> bool:
        """Whether the C products take rows of this depth, with the dtype and device of `x`."""
        if not (native.takes(x) and widest_vectors().startswith("AVX")):
            return False
        return x.dtype is torch.float32 or (has_native_bfloat16() and depth % 2 == 0)

    @staticmethod
    def can_hold(matrix: Matrix, dtype: torch.dtype) -> bool:
        """In at most 16 bits a weight. With wider ones, a layer is no faster here than in oneDNN."""
        values = matrix.values if isinstance(matrix, Quantized) else matrix
        narrow = values.dtype is torch.int8 or values.dtype is dtype is torch.bfloat16
        return Panels.can_multiply(values.new_empty(0, dtype=dtype), values.shape[-1]) and (
            narrow or fits_in_half(values)
        )

    def unpacked(self) -> Tensor:
        values = self._values.transpose(-3, -2).flatten(-2).flatten(-3, -2)
        whole = values.to(self.dtype) if self._scales is None else Quantized(values, self._scales).restored(self.dtype)
        return whole[..., : self.outputs, :]
