"""Weights in eight or four bits for the C integer products, which round activations to eight.

Both sides of a product are first multiplied by a Hadamard matrix, a block of the depth at a time.
That leaves the product as it was, and spreads the outliers that would coarsen a block's steps.
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from . import huge_pages, library
from .cpu import widest_vectors
from .groups import GROUP, balance_inputs, fit_four_bits, rows_at_once

ROTATION = 64
"""The length of a block. These two constants match `csrc/products.h`."""
PANEL = 32

_INT8_OFFSET = 128


class Rotated(NamedTuple):
    """Matrices [..., outputs, depth], already in the panels that `csrc/products.h` describes."""

    panels: Tensor
    """[..., panels, blocks or groups, the bytes of one], in uint8."""
    input_scales: Tensor
    """[..., depth], in float32. Activations are multiplied by these, and then rotated."""
    outputs: int
    bits: int

    @staticmethod
    def suits(weight: Tensor) -> bool:
        """Whether this machine has integer products for the weight's device and dtype."""
        has_products = library.kernels is not None and widest_vectors().startswith("AVX")
        return has_products and weight.is_cpu and weight.dtype in (torch.float32, torch.bfloat16)

    @classmethod
    def of(cls, weight: Tensor, bits: int) -> "Rotated":
        *leading, outputs, depth = weight.shape
        pack = _pack_int8 if bits == 8 else _pack_int4
        panel_shape = pack(torch.zeros(PANEL, depth + -depth % ROTATION)).shape[1:]
        panels = huge_pages.empty((*leading, -(-outputs // PANEL), *panel_shape), torch.uint8)
        input_scales = torch.empty(*leading, depth)

        # Without random signs, inputs that are all positive would rotate into one outlier.
        signs = torch.randint(2, (depth,), generator=torch.Generator().manual_seed(0)) * 2 - 1
        panels_at_once = max(rows_at_once(weight) // PANEL, 1)
        for index in itertools.product(*map(range, leading)):
            input_scales[index] = balance_inputs(weight[index]) * signs
            sources = weight[index].split(panels_at_once * PANEL)
            for source, target in zip(sources, panels[index].split(panels_at_once), strict=True):
                padding = (0, -depth % ROTATION, 0, -len(source) % PANEL)
                balanced = F.pad(source / input_scales[index], padding)
                target.copy_(pack(_rotate(balanced).div_(ROTATION)))
        return cls(panels, input_scales, outputs, bits)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        balanced = _rotate(self.rounded_weights())[..., : self.input_scales.shape[-1]]
        return (balanced * self.input_scales[..., None, :]).to(dtype)

    def rounded_weights(self) -> Tensor:
        """Returns the rotated weights that the codes stand for, padded to whole blocks."""
        unpack = _unpack_int8 if self.bits == 8 else _unpack_int4
        rows = unpack(self.panels.flatten(0, -3))
        return rows.view(*self.panels.shape[:-3], -1, rows.shape[-1])[..., : self.outputs, :]

    def rounded_inputs(self, x: Tensor) -> Tensor:
        """Returns what the C product of one matrix makes of `x`, to go with `rounded_weights`."""
        scaled = F.pad(x * self.input_scales, (0, -x.shape[-1] % ROTATION))
        blocks = _rotate(scaled).unflatten(-1, (-1, ROTATION))
        peaks = blocks.abs().amax(-1, keepdim=True)
        gains = torch.full_like(peaks, 127) / peaks.clamp(min=1e-30)
        return (blocks * gains).round_().mul_(peaks / 127).flatten(-2)


def _rotate(rows: Tensor) -> Tensor:
    """Transforms each block in the order that C does. Doing it twice multiplies by ROTATION."""
    # With the blocks side by side, each stage adds and subtracts whole vectors.
    source = rows.reshape(-1, ROTATION).T.clone(memory_format=torch.contiguous_format)
    target = torch.empty_like(source)
    for stage in range(ROTATION.bit_length() - 1):
        pairs = (ROTATION >> stage + 1, 2, source.shape[1] << stage)
        low, high = source.view(pairs).unbind(1)
        sums, differences = target.view(pairs).unbind(1)
        torch.add(low, high, out=sums)
        torch.sub(low, high, out=differences)
        source, target = target, source
    return source.T.contiguous().view(rows.shape)


def _to_panels(values: Tensor, parts: int) -> Tensor:
    """[outputs, parts * steps * 4 bytes] -> [panels, parts, steps * PANEL * 4 bytes]"""
    words = values.view(torch.int32).view(len(values) // PANEL, PANEL, parts, -1)
    return words.permute(0, 2, 3, 1).contiguous().flatten(2).view(torch.uint8)


def _from_panels(panels: Tensor) -> Tensor:
    """[panels, parts, steps * PANEL * 4 bytes] -> [outputs, parts, steps * 4 bytes]"""
    values = panels.unflatten(2, (-1, PANEL, 4)).permute(0, 3, 1, 2, 4)
    return values.flatten(3).flatten(0, 1).contiguous()


def _pack_int8(rows: Tensor) -> Tensor:
    blocks = rows.unflatten(1, (-1, ROTATION))
    scales = (blocks.abs().amax(-1) / 127).bfloat16()
    # A scale that was rounded down puts its peak at most half a step further out.
    codes = (blocks / scales.float().clamp(min=1e-30)[..., None]).round_().clamp_(-127, 127)
    codes = codes.add_(_INT8_OFFSET).to(torch.uint8).flatten(1)
    scale_bytes = scales.unflatten(0, (-1, PANEL)).mT.flatten().view(torch.uint8)
    code_bytes = _to_panels(codes, scales.shape[1])
    return torch.cat((scale_bytes.view(*code_bytes.shape[:2], -1), code_bytes), -1)


def _unpack_int8(panels: Tensor) -> Tensor:
    scales = panels[..., : 2 * PANEL].view(torch.bfloat16).mT.flatten(0, 1)
    codes = _from_panels(panels[..., 2 * PANEL :]).float() - _INT8_OFFSET
    return codes.mul_(scales[..., None]).flatten(1)


def _pack_int4(rows: Tensor) -> Tensor:
    codes, scales, offsets = fit_four_bits(rows)
    low, high = codes.view(torch.int32).view(*scales.shape, GROUP // 8, 2).unbind(-1)
    lines = torch.stack((scales, offsets), -1).view(torch.int32)
    return _to_panels(torch.cat((lines, low | high << 4), -1).flatten(1), scales.shape[1])


def _unpack_int4(panels: Tensor) -> Tensor:
    groups = _from_panels(panels)
    scales, offsets = groups[..., :4].view(torch.bfloat16).split(1, -1)
    packed = groups[..., 4:].unflatten(-1, (-1, 4))
    codes = torch.cat((packed & 15, packed >> 4), -1).flatten(2)
    return codes.float().mul_(scales).add_(offsets).flatten(1)
