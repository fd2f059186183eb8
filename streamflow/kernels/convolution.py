"""Convolutions along the width of channels-last images, against a constant weight."""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from . import native
from .choice import fusable
from .panels import Panels, operand_dtype

_WIDEST_DIRECT_PADDING = 3
"""Given more, oneDNN on AVX2 falls back to a matrix product whose rounding depends on the thread
count.
"""

Convolve = Callable[[Tensor], Tensor]
_Windows = Callable[[int, int, int], None]
"""Given the addresses of an output and of one padded input, it writes so many steps."""


class _Shape(NamedTuple):
    channels: int
    outputs: int
    reach: int
    """From a window's first step to its last."""
    stride: int
    padding: int


def pack_convolution(
    weight: Tensor, bias: Tensor | None, stride: int, padding: int, dilation: int, groups: int
) -> Convolve:
    """weight: [outputs, channels of a group, 1, taps]."""
    if not Panels.can_multiply(weight):
        return _by_torch(weight, bias, stride, padding, dilation, groups)
    if len(weight) == groups:
        return _one_output_a_group(weight, bias, stride, padding, dilation)
    if groups == 1:
        return _in_panels(weight, bias, stride, padding, dilation)
    biases = [None] * groups if bias is None else bias.chunk(groups)
    parts = [
        _in_panels(*own, stride, padding, dilation)
        for own in zip(weight.chunk(groups), biases, strict=True)
    ]
    return lambda x: torch.cat(
        [part(own) for part, own in zip(parts, x.chunk(groups, 1), strict=True)], 1
    )


def _by_torch(
    weight: Tensor, bias: Tensor | None, stride: int, padding: int, dilation: int, groups: int
) -> Convolve:
    weight = weight.contiguous(memory_format=torch.channels_last)
    strides = [1, stride]
    paddings = [0, padding]
    dilations = [1, dilation]

    def portable(x: Tensor) -> Tensor:
        return torch.convolution(
            x, weight, bias, strides, paddings, dilations, False, [0, 0], groups
        )

    # torch picks a CPU backend by batch size, length and thread count, and each rounds differently.
    # Asking for oneDNN by name keeps a request's audio the same whatever its batch and placement.
    # These operators are private.
    def onednn(x: Tensor) -> Tensor:
        tail: tuple[object, ...] = (strides, dilations, groups, "none", [], "")
        if padding > _WIDEST_DIRECT_PADDING:
            return torch.ops.mkldnn._convolution_pointwise(
                F.pad(x, (padding, padding)), weight, bias, [0, 0], *tail
            )
        return torch.ops.mkldnn._convolution_pointwise(x, weight, bias, paddings, *tail)

    if weight.device.type == "cpu":
        with contextlib.suppress(RuntimeError, AttributeError):
            onednn(weight.new_zeros(1, weight.shape[1] * groups, 1, weight.shape[-1] * dilation))
            return onednn
    return portable


def _in_panels(
    weight: Tensor, bias: Tensor | None, stride: int, padding: int, dilation: int
) -> Convolve:
    """A product whose rows are the input's overlapping windows. oneDNN would lay the weight out at
    each call.
    """
    outputs, channels, _, taps = weight.shape
    operands = operand_dtype(weight.dtype, weight.permute(0, 2, 3, 1))
    panels = Panels(weight.permute(0, 2, 3, 1).flatten(1), weight.dtype, operands, bias)
    gap = (dilation - 1) * channels

    def windows(out: int, x: int, count: int) -> None:
        native.kernels.product(out, x, count, stride * channels, *panels.arguments, channels, gap)

    def twin() -> Convolve:
        unpacked = panels.unpacked().view(outputs, 1, taps, channels).permute(0, 3, 1, 2)
        return _by_torch(unpacked, bias, stride, padding, dilation, 1)

    shape = _Shape(channels, outputs, dilation * (taps - 1), stride, padding)
    return _in_c(windows, twin, shape, weight.dtype, operands)


def _one_output_a_group(
    weight: Tensor, bias: Tensor | None, stride: int, padding: int, dilation: int
) -> Convolve:
    """Depthwise, or down to one channel. A panel would be nearly all padding."""
    groups, each, _, taps = weight.shape
    channels = groups * each
    by_tap = weight.reshape(channels, taps).T.float().contiguous()
    offsets = torch.zeros(groups, each)  # a sum starts from its bias, as torch's does
    if bias is not None:
        offsets[:, 0] = bias
    sizes = taps, dilation * channels, channels, groups, weight.dtype is native.NARROW

    def windows(out: int, x: int, count: int) -> None:
        native.kernels.convolve_groups(
            out, x, count, stride * channels, by_tap.data_ptr(), offsets.data_ptr(), *sizes
        )

    twin = functools.partial(_by_torch, weight, bias, stride, padding, dilation, groups)
    shape = _Shape(channels, groups, dilation * (taps - 1), stride, padding)
    return _in_c(windows, twin, shape, weight.dtype, weight.dtype)


def _in_c(
    windows: _Windows,
    make_twin: Callable[[], Convolve],
    shape: _Shape,
    dtype: torch.dtype,
    operands: torch.dtype,
) -> Convolve:
    channels, outputs, reach, stride, padding = shape
    twin = functools.cache(make_twin)

    @fusable
    def packed_convolution(x: Tensor) -> Tensor:
        batch, given, _, length = x.shape
        count = (length + 2 * padding - reach - 1) // stride + 1
        if not (given == channels and count > 0 and x.dtype is dtype and native.takes(x)):
            return twin()(x)
        rows = x.squeeze(2).mT.to(operands)
        if padding:
            margin = rows.new_zeros(batch, padding, channels)
            rows = torch.cat((margin, rows, margin), 1)
        out = rows.new_empty(batch, count, outputs)
        for target, source in zip(out, rows.contiguous(), strict=True):
            windows(target.data_ptr(), source.data_ptr(), count)
        return out.to(dtype).mT.unsqueeze(2)

    return packed_convolution
