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

_MAX_ONEDNN_PADDING = 3
"""With more, oneDNN on AVX2 uses a matrix product whose rounding depends on the thread count."""

Convolve = Callable[[Tensor], Tensor]
_Kernel = Callable[[int, int, int], None]
"""Takes the address of an output, the address of one padded input, and how many steps to write."""


class _Shape(NamedTuple):
    channels: int
    outputs: int
    reach: int
    """The distance from a window's first step to its last."""
    stride: int
    padding: int


def pack_convolution(
    weight: Tensor, bias: Tensor | None, stride: int, padding: int, dilation: int, groups: int
) -> Convolve:
    """Lays out a weight of [outputs, channels of a group, 1, taps] for its device."""
    if not Panels.can_multiply(weight):
        return pack_for_torch(weight, bias, stride, padding, dilation, groups)
    if len(weight) == groups:
        return _pack_depthwise(weight, bias, stride, padding, dilation)
    if groups == 1:
        return _pack_in_panels(weight, bias, stride, padding, dilation)

    biases = [None] * groups if bias is None else bias.chunk(groups)
    convolutions = [
        _pack_in_panels(group_weight, group_bias, stride, padding, dilation)
        for group_weight, group_bias in zip(weight.chunk(groups), biases, strict=True)
    ]

    def grouped(x: Tensor) -> Tensor:
        pairs = zip(convolutions, x.chunk(groups, 1), strict=True)
        return torch.cat([convolve(group_input) for convolve, group_input in pairs], 1)

    return grouped


def pack_for_torch(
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
        options: tuple[object, ...] = (strides, dilations, groups, "none", [], "")
        if padding > _MAX_ONEDNN_PADDING:
            padded = F.pad(x, (padding, padding))
            return torch.ops.mkldnn._convolution_pointwise(padded, weight, bias, [0, 0], *options)
        return torch.ops.mkldnn._convolution_pointwise(x, weight, bias, paddings, *options)

    if weight.device.type == "cpu":
        with contextlib.suppress(RuntimeError, AttributeError):
            probe = weight.new_zeros(1, weight.shape[1] * groups, 1, weight.shape[-1] * dilation)
            onednn(probe)
            return onednn
    return portable


def _pack_in_panels(
    weight: Tensor, bias: Tensor | None, stride: int, padding: int, dilation: int
) -> Convolve:
    """Convolves by a matrix product whose rows are the input's overlapping windows.

    oneDNN would lay the weight out again at each call.
    """
    outputs, channels, _, taps = weight.shape
    channels_last = weight.permute(0, 2, 3, 1)
    operands = operand_dtype(weight.dtype, channels_last)
    panels = Panels(channels_last.flatten(1), weight.dtype, operands, bias)
    gap = (dilation - 1) * channels

    def kernel(out: int, x: int, steps: int) -> None:
        native.kernels.product(out, x, steps, stride * channels, *panels.arguments, channels, gap)

    def make_fallback() -> Convolve:
        unpacked = panels.unpacked().view(outputs, 1, taps, channels).permute(0, 3, 1, 2)
        return pack_for_torch(unpacked, bias, stride, padding, dilation, 1)

    shape = _Shape(channels, outputs, dilation * (taps - 1), stride, padding)
    return _wrap_kernel(kernel, make_fallback, shape, weight.dtype, operands)


def _pack_depthwise(
    weight: Tensor, bias: Tensor | None, stride: int, padding: int, dilation: int
) -> Convolve:
    """Handles any convolution with one output for each group, as one down to a single channel has.

    A panel would be nearly all padding.
    """
    groups, group_channels, _, taps = weight.shape
    channels = groups * group_channels
    by_tap = weight.reshape(channels, taps).T.float().contiguous()
    # A sum starts from its bias, as torch's does.
    initial = torch.zeros(groups, group_channels)
    if bias is not None:
        initial[:, 0] = bias
    sizes = (taps, dilation * channels, channels, groups, weight.dtype is native.BF16)

    def kernel(out: int, x: int, steps: int) -> None:
        native.kernels.convolve_groups(
            out, x, steps, stride * channels, by_tap.data_ptr(), initial.data_ptr(), *sizes
        )

    def make_fallback() -> Convolve:
        return pack_for_torch(weight, bias, stride, padding, dilation, groups)

    shape = _Shape(channels, groups, dilation * (taps - 1), stride, padding)
    return _wrap_kernel(kernel, make_fallback, shape, weight.dtype, weight.dtype)


def _wrap_kernel(
    kernel: _Kernel,
    make_fallback: Callable[[], Convolve],
    shape: _Shape,
    dtype: torch.dtype,
    operands: torch.dtype,
) -> Convolve:
    """Runs a C kernel on each item of a batch. The fallback is built only if an input needs it."""
    channels, outputs, reach, stride, padding = shape
    get_fallback = functools.cache(make_fallback)

    @fusable
    def packed_convolution(x: Tensor) -> Tensor:
        batch, x_channels, _, length = x.shape
        steps = (length + 2 * padding - reach - 1) // stride + 1
        if not (x_channels == channels and steps > 0 and x.dtype is dtype and native.supports(x)):
            return get_fallback()(x)

        rows = x.squeeze(2).mT.to(operands)
        if padding:
            margin = rows.new_zeros(batch, padding, channels)
            rows = torch.cat((margin, rows, margin), 1)
        out = rows.new_empty(batch, steps, outputs)
        for target, source in zip(out, rows.contiguous(), strict=True):
            kernel(target.data_ptr(), source.data_ptr(), steps)
        return out.to(dtype).mT.unsqueeze(2)

    return packed_convolution
