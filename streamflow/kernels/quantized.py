"""Weights in eight bits, with a scale for each output. Activations keep their dtype."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

Quantization = Literal["int8", "fp8"]
_DTYPE_AND_MAX_VALUE = {"int8": (torch.int8, 127), "fp8": (torch.float8_e4m3fn, 448)}
_VALUES_AT_ONCE = 1 << 24


class Quantized(NamedTuple):
    """A weight that equals its eight-bit values times each output's scale."""

    values: Tensor
    """[..., outputs, depth]. FP8 is held as its bits, in uint8, which every device can move."""
    scales: Tensor
    """[..., outputs], in float32."""

    @classmethod
    def of(cls, weight: Tensor, quantization: Quantization) -> "Quantized":
        dtype, max_value = _DTYPE_AND_MAX_VALUE[quantization]
        peaks = torch.linalg.vector_norm(weight, torch.inf, -1).float()
        scales = peaks.clamp(min=1e-30) / max_value
        values = torch.empty_like(weight, dtype=dtype, memory_format=torch.contiguous_format)

        # Convert a piece at a time, since a float32 copy of all the experts might not fit.
        rows = max(_VALUES_AT_ONCE // weight.shape[-1], 1)
        pieces = (each.flatten(0, -2).split(rows) for each in (values, weight, scales[..., None]))
        for target, source, scale in zip(*pieces, strict=True):
            scaled = (source / scale).clamp_(-max_value, max_value)
            if dtype is torch.int8:
                scaled.round_()
            target.copy_(scaled)

        if dtype is not torch.int8:
            values = values.view(torch.uint8)
        return cls(values, scales)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        values = self.values
        if values.dtype is torch.uint8:
            values = values.view(torch.float8_e4m3fn)
        return values.to(dtype).mul_(self.scales[..., None])


Matrix = Tensor | Quantized


def maybe_quantize(weight: Tensor, quantization: Quantization | None) -> Matrix:
    return Quantized.of(weight, quantization) if quantization else weight


def maybe_dequantize(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else matrix.dequantize(dtype)


def values_and_scales(matrix: Matrix) -> tuple[Tensor, Tensor | None]:
    """Splits a matrix into its stored values and, if it is quantised, its scales."""
    return matrix if isinstance(matrix, Quantized) else (matrix, None)
