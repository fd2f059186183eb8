"""Weights in the layouts that the C products read, which `csrc/products.c` describes."""

import torch
from torch import Tensor
from torch.nn import functional as F

from . import huge_pages, native
from .cpu import has_native_bfloat16
from .quantized import Matrix, Quantized, values_and_scales
from .rotated import PANEL, Rotated

_HALF_SUBNORMAL_ROUNDING = 2.0**-25
_PANEL_SHAPES = {torch.float32: (16, 1), torch.bfloat16: (32, 2)}
"""By operand dtype: the outputs in a panel, and how many steps of depth lie side by side."""
_FORMATS = {torch.uint8: 1, torch.float16: 2, torch.bfloat16: 2, torch.float32: 3}
"""The formats as `csrc/products.h` numbers them. uint8 holds FP8."""
_FORMATS_BY_BITS = {8: 0, 4: 4}
_FP8_GAIN = 256
"""The C products read an FP8 weight as its value divided by this."""


def fits_in_half(weight: Tensor) -> bool:
    """Whether a float32 weight on the CPU came from 16 bits, as most published weights do."""
    return weight.is_cpu and weight.dtype is torch.float32 and _survives_half(weight)


def _survives_half(weight: Tensor) -> bool:
    pieces = weight.flatten(0, -2).split(4096)
    return all(
        (rows.half().float() - rows).abs().max() <= _HALF_SUBNORMAL_ROUNDING for rows in pieces
    )


def operand_dtype(dtype: torch.dtype, *matrices: Matrix) -> torch.dtype:
    """Returns the dtype in which the C products take activations of `dtype`.

    It is float32, unless they round them to integers, or can multiply in bfloat16. That needs an
    even depth and no FP8.
    """
    if all(isinstance(matrix, Rotated) for matrix in matrices):
        return dtype
    for matrix in matrices:
        values, _ = values_and_scales(matrix)
        if values.dtype is torch.uint8 or values.shape[-1] % 2:
            return torch.float32
    return dtype if has_native_bfloat16() else torch.float32


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class Panels:
    """Owns the packed copy of matrices [..., outputs, depth], at addresses that never change.

    `dtype` is the layer's. The C product takes and gives the dtype `operands`.
    """

    def __init__(
        self, matrix: Matrix, dtype: torch.dtype, operands: torch.dtype, bias: Tensor | None = None
    ) -> None:
        self.dtype = dtype
        self.operands = operands
        self.bias = bias
        self.rotated = matrix if isinstance(matrix, Rotated) else None
        self._scales: Tensor | None
        if isinstance(matrix, Rotated):
            self._values, self._scales, self.outputs, bits = matrix
            self.depth = matrix.input_scales.shape[-1]
            weight_format = _FORMATS_BY_BITS[bits]
        else:
            self._pack(*values_and_scales(matrix))
            weight_format = _FORMATS[self._values.dtype]
        padding = (0, -self.outputs % PANEL)
        self._padded_bias = None if bias is None else F.pad(bias.float(), padding)

        self.mix_arguments = (_address(self._values), _address(self._scales), weight_format)
        """The arguments that describe these matrices to the C function `mix`."""
        self.arguments = (
            _address(self._values),
            _address(self._scales),
            _address(self._padded_bias),
            self.depth,
            self.outputs,
            weight_format,
            operands is native.BF16,
        )
        """The arguments that describe this matrix to the C function `product`."""

    can_multiply = staticmethod(native.can_multiply)

    def _pack(self, values: Tensor, scales: Tensor | None) -> None:
        if scales is None and self.operands is torch.float32:
            values = values.half() if _survives_half(values) else values.float()
        self.outputs, self.depth = values.shape[-2:]

        panel_width, depth_group = _PANEL_SHAPES[self.operands]
        padding = (0, -self.outputs % panel_width)
        panels = F.pad(values, (0, 0, *padding)).unflatten(-2, (-1, panel_width))
        panels = panels.unflatten(-1, (-1, depth_group)).transpose(-3, -2)
        self._values = huge_pages.empty(panels.shape, panels.dtype).copy_(panels)
        self._scales = None if scales is None else F.pad(scales * _FP8_GAIN, padding)

    def unpacked(self) -> Tensor:
        """Rebuilds the plain matrices, for torch."""
        if self.rotated:
            return self.rotated.dequantize(self.dtype)
        values = self._values.transpose(-3, -2).flatten(-2).flatten(-3, -2)
        if self._scales is not None:
            values = Quantized(values, self._scales / _FP8_GAIN).dequantize(self.dtype)
        return values.to(self.dtype)[..., : self.outputs, :]

    def multiply_in_torch(self, x: Tensor) -> Tensor:
        """Computes what the C product of one matrix does, to within a float's rounding."""
        if not self.rotated:
            return F.linear(x, self.unpacked(), self.bias)
        operands = (self.rotated.rounded_inputs(x), self.rotated.rounded_weights())
        return F.linear(*operands, None if self.bias is None else self.bias.float()).to(x.dtype)
