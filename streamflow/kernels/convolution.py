"""Convolutions along the width of channels-last images, against a constant weight."""

import contextlib
import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from . import native
from .choice import fusable
from .panels import Panels

_WIDEST_DIRECT_PADDING = 3
"""Given more, oneDNN on AVX2 falls back to a matrix product whose rounding depends on the thread count."""


def pack_convolution(
    weight: Tensor, bias: Tensor | None, stride: int, padding: int, dilation: int, groups: int
) -> Callable[[Tensor], Tensor]:
    (outputs, channels), dtype = weight.shape[:2], weight.dtype
    if groups == 1 and outputs > 1 and Panels.can_multiply(weight, channels) and Panels.are_fastest(dtype):
        matrix = weight.permute(0, 2, 3, 1).flatten(1)
        return _in_panels(Panels(matrix, dtype, bias), channels, stride, padding, dilation)
    return _by_torch(weight, bias, stride, padding, dilation, groups)


def _by_torch(
    weight: Tensor, bias: Tensor | None, stride: int, padding: int, dilation: int, groups: int
) -> Callable[[Tensor], Tensor]:
    weight = weight.contiguous(memory_format=torch.channels_last)
    strides, paddings, dilations = [1, stride], [0, padding], [1, dilation]

    def portable(x: Tensor) -> Tensor:
        return torch.convolution(x, weight, bias, strides, paddings, dilations, False, [0, 0], groups)

    # torch picks a CPU backend by batch size, length and thread count, and each rounds differently. Asking for
    # oneDNN by name keeps a request's audio the same whatever its batch and placement. These operators are private.
    def onednn(x: Tensor) -> Tensor:
        tail: tuple[object, ...] = (strides, dilations, groups, "none", [], "")
        if padding > _WIDEST_DIRECT_PADDING:
            return torch.ops.mkldnn._convolution_pointwise(F.pad(x, (padding, padding)), weight, bias, [0, 0], *tail)
        return torch.ops.mkldnn._convolution_pointwise(x, weight, bias, paddings, *tail)

    if weight.device.type == "cpu":
        with contextlib.suppress(RuntimeError, AttributeError):
            onednn(weight.new_zeros(1, weight.shape[1] * groups, 1, weight.shape[-1] * dilation))
            return onednn
    return portable


def _in_panels(panels: Panels, channels: int, stride: int, padding: int, dilation: int) -> Callable[[Tensor], Tensor]:
    """A product whose rows are the input's overlapping windows. oneDNN would lay the weight out at each call."""
    reach, runs = dilation * (panels.depth // channels - 1), (channels, (dilation - 1) * channels)

    @functools.cache
    def twin() -> Callable[[Tensor], Tensor]:
        weight = panels.unpacked().view(panels.outputs, 1, -1, channels).permute(0, 3, 1, 2)
        return _by_torch(weight, panels.bias, stride, padding, dilation, 1)

    @fusable
    def packed_convolution(x: Tensor) -> Tensor:
        batch, given, _, length = x.shape
        count = (length + 2 * padding - reach - 1) // stride + 1
        if not (given == channels and count > 0 and x.dtype is panels.dtype and native.takes(x)):
            return twin()(x)
        rows = x.squeeze(2).mT
        if padding:
            margin = rows.new_zeros(batch, padding, channels)
            rows = torch.cat((margin, rows, margin), 1)
        out = x.new_empty(batch, count, panels.outputs)
        for target, source in zip(out, rows.contiguous(), strict=True):
            places = target.data_ptr(), source.data_ptr(), count, stride * channels
            native.kernels.product(*places, *panels.arguments, *runs)
        return out.mT.unsqueeze(2)

    return packed_convolution
