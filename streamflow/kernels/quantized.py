"""Weights in eight bits, with a scale for each output. Activations keep their dtype."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

Quantization = Literal["int8", "fp8"]
_FORMATS = {"int8": (torch.int8, 127), "fp8": (torch.float8_e4m3fn, 448)}
_VALUES_AT_ONCE = 1 << 24


class Quantized(NamedTuple):
    values: Tensor
    """[..., outputs, depth].

    Those of FP8 are its bits, as uint8, which every kernel and device can move.
    """
    scales: Tensor
    """[..., outputs], in float32."""

    @classmethod
    def of(cls, weight: Tensor, quantization: Quantization) -> "Quantized":
        dtype, largest = _FORMATS[quantization]
        scales = torch.linalg.vector_norm(weight, torch.inf, -1).float().clamp(min=1e-30) / largest
        values = torch.empty_like(weight, dtype=dtype, memory_format=torch.contiguous_format)
        # A float32 copy of all the experts might not fit.
        rows = max(_VALUES_AT_ONCE // weight.shape[-1], 1)
        pieces = (each.flatten(0, -2).split(rows) for each in (values, weight, scales[..., None]))
        for target, source, scale in zip(*pieces, strict=True):
            scaled = (source / scale).clamp_(-largest, largest)
            target.copy_(scaled.round_() if dtype is torch.int8 else scaled)
        return cls(values if dtype is torch.int8 else values.view(torch.uint8), scales)

    def restored(self, dtype: torch.dtype) -> Tensor:
        values = (
            self.values.view(torch.float8_e4m3fn)
            if self.values.dtype is torch.uint8
            else self.values
        )
        return values.to(dtype).mul_(self.scales[..., None])


Matrix = Tensor | Quantized


def stored(weight: Tensor, quantization: Quantization | None) -> Matrix:
    return Quantized.of(weight, quantization) if quantization else weight


def restored(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else matrix.restored(dtype)
