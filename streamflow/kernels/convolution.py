"""Convolutions along the width of channels-last images, against a constant weight."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

_WIDEST_DIRECT_PADDING = 3
"""Given more, oneDNN on AVX2 falls back to a matrix product whose rounding depends on the thread count."""


def pack_convolution(
    weight: Tensor, bias: Tensor | None, stride: int, padding: int, dilation: int, groups: int, transposed: bool
) -> Callable[[Tensor], Tensor]:
    weight = weight.contiguous(memory_format=torch.channels_last)
    strides, paddings, dilations = [1, stride], [0, padding], [1, dilation]

    def portable(x: Tensor) -> Tensor:
        return torch.convolution(x, weight, bias, strides, paddings, dilations, transposed, [0, 0], groups)

    # torch picks a CPU backend by batch size, length and thread count, and each rounds differently. Asking for
    # oneDNN by name keeps a request's audio the same whatever its batch and placement. These operators are private.
    def onednn(x: Tensor) -> Tensor:
        tail: tuple[object, ...] = (strides, dilations, groups, "none", [], "")
        if transposed:
            return torch.ops.mkldnn._convolution_transpose_pointwise(x, weight, bias, paddings, [0, 0], *tail)
        if padding > _WIDEST_DIRECT_PADDING:
            return torch.ops.mkldnn._convolution_pointwise(F.pad(x, (padding, padding)), weight, bias, [0, 0], *tail)
        return torch.ops.mkldnn._convolution_pointwise(x, weight, bias, paddings, *tail)

    if weight.device.type == "cpu":
        channels = weight.shape[0] if transposed else weight.shape[1] * groups
        with contextlib.suppress(RuntimeError, AttributeError):
            onednn(weight.new_zeros(1, channels, 1, weight.shape[-1] * dilation))
            return onednn
    return portable
