"""Weights in eight bits with a scale for each output, or in four with a scale for each group."""

import itertools
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

Quantization = Literal["int8", "fp8", "int4"]
GROUP = 32
"""How many neighbours along the depth share a scale in `Int4`."""
_DTYPE_AND_MAX_VALUE = {"int8": (torch.int8, 127), "fp8": (torch.float8_e4m3fn, 448)}
_VALUES_AT_ONCE = 1 << 24
_MAX_CODE = 15
_REFITS = 2


class Quantized(NamedTuple):
    """A weight that equals its eight-bit values times each output's scale."""

    values: Tensor
    """[..., outputs, depth]. FP8 is held as its bits, in uint8, which every device can move."""
    scales: Tensor
    """[..., outputs], in float32."""

    @classmethod
    def of(cls, weight: Tensor, quantization: Literal["int8", "fp8"]) -> "Quantized":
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


class Int4(NamedTuple):
    """A weight that equals (code * its group's scale + its group's offset) * its input's scale.

    Codes run from 0 to 15. Zeros pad the depth to a whole number of groups.
    """

    values: Tensor
    """[..., outputs, groups * GROUP / 2], in uint8. A byte's low half is the earlier code."""
    scales: Tensor
    """[..., outputs, groups], in bfloat16."""
    offsets: Tensor
    """[..., outputs, groups], in bfloat16."""
    input_scales: Tensor
    """[..., depth], in float32. A product applies them to its activations."""

    @classmethod
    def of(cls, weight: Tensor) -> "Int4":
        *leading, outputs, depth = weight.shape
        groups = -(-depth // GROUP)
        values = weight.new_empty(*leading, outputs, groups * GROUP // 2, dtype=torch.uint8)
        scales, offsets = weight.new_empty(2, *leading, outputs, groups, dtype=torch.bfloat16)
        input_scales = weight.new_empty(*leading, depth, dtype=torch.float32)

        rows = max(_VALUES_AT_ONCE // depth, 1)
        for index in itertools.product(*map(range, leading)):
            input_scales[index] = balance_inputs(weight[index])
            pieces = (each[index].split(rows) for each in (weight, values, scales, offsets))
            for source, own_values, own_scales, own_offsets in zip(*pieces, strict=True):
                balanced = F.pad(source / input_scales[index], (0, -depth % GROUP))
                codes, own_scales[:], own_offsets[:] = _fit_groups(
                    balanced.unflatten(1, (-1, GROUP))
                )
                codes = codes.flatten(1).to(torch.uint8)
                own_values[:] = codes[:, 0::2] | codes[:, 1::2] << 4
        return cls(values, scales, offsets, input_scales)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        codes = torch.stack((self.values & 15, self.values >> 4), -1).view(
            *self.scales.shape, GROUP
        )
        balanced = codes.float().mul_(self.scales[..., None]).add_(self.offsets[..., None])
        balanced = balanced.flatten(-2)[..., : self.input_scales.shape[-1]]
        return (balanced * self.input_scales[..., None, :]).to(dtype)


def balance_inputs(matrix: Tensor) -> Tensor:
    """Returns the size of each column of [outputs, depth], with every row counting alike.

    Training gives small weights to inputs that are large. Dividing by these sizes therefore spends
    precision where errors are multiplied most, and it needs no calibration data.
    """
    outputs, depth = matrix.shape
    energy = matrix.new_zeros(depth, dtype=torch.float32)
    for rows in matrix.split(max(_VALUES_AT_ONCE // depth, 1)):
        squares = rows.float().square()
        energy += (squares / squares.mean(1, keepdim=True).clamp(min=1e-30)).sum(0)
    return (energy / outputs).sqrt().clamp(min=1 / 64)


def _fit_groups(groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns codes, scales and offsets for [..., GROUP].

    It starts from each group's range, and then alternates rounding with a least-squares line.
    """

    def codes_for(scale: Tensor, offset: Tensor) -> Tensor:
        return (groups - offset).div_(scale.clamp(min=1e-30)).round_().clamp_(0, _MAX_CODE)

    offset, highest = groups.aminmax(dim=-1, keepdim=True)
    scale = (highest - offset) / _MAX_CODE
    mean = groups.mean(-1, keepdim=True)
    for _ in range(_REFITS):
        codes = codes_for(scale, offset)
        mean_code = codes.mean(-1, keepdim=True)
        codes -= mean_code
        variance = codes.square().sum(-1, keepdim=True)
        scale = (codes * groups).sum(-1, keepdim=True) / variance.clamp(min=1e-30)
        offset = mean - scale * mean_code

    scale = scale.bfloat16()
    offset = offset.bfloat16()
    return codes_for(scale, offset), scale[..., 0], offset[..., 0]


Matrix = Tensor | Quantized | Int4


def maybe_quantize(weight: Tensor, quantization: Quantization | None) -> Matrix:
    if quantization == "int4":
        return Int4.of(weight)
    return Quantized.of(weight, quantization) if quantization else weight


def maybe_dequantize(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else matrix.dequantize(dtype)


def values_and_scales(matrix: Matrix) -> tuple[Tensor, Tensor | None]:
    """Splits a matrix into values and, if it has one for each output, its scales.

    `Int4` is widened to float32, for a kernel that cannot read it.
    """
    if isinstance(matrix, Quantized):
        return matrix
    return maybe_dequantize(matrix, torch.float32), None
