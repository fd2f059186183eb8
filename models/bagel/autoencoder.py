"""The two halves of FLUX's autoencoder."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from streamflow.checkpoints import Weights

from .checkpoint import LATENT_WIDTH
from .images import as_signal

Layer = Callable[[Tensor], Tensor]

_CHANNELS = LATENT_WIDTH // 4
_SCALE = 0.3611
_SHIFT = 0.1159
_LEVELS = 4


class _Geometry(NamedTuple):
    widths: tuple[int, ...] = (128, 256, 512, 512)
    blocks: int = 2

    @classmethod
    def of(cls, weights: Weights) -> "_Geometry":
        """No config gives it. Without a file, it is the published one."""
        shapes = [
            weights.shape_of(f"encoder.down.{level}.block.0.conv1.bias") for level in range(_LEVELS)
        ]
        blocks = next(
            n for n in itertools.count() if f"encoder.down.0.block.{n}.conv1.bias" not in weights
        )
        return cls(tuple(shape[0] for shape in shapes if shape), blocks) if all(shapes) else cls()


def _convolution(
    weights: Weights, inputs: int, outputs: int, kernel: int = 3, stride: int = 1
) -> Layer:
    weight = weights.take("weight", outputs, inputs, kernel, kernel)
    bias = weights.take("bias", outputs)
    return lambda x: F.conv2d(x, weight, bias, stride, kernel // 2 if stride == 1 else 0)


def _norm(weights: Weights, width: int) -> Layer:
    weight = weights.take("weight", width)
    bias = weights.take("bias", width)
    return lambda x: F.group_norm(x, 32, weight, bias, 1e-6)


def _activated(weights: Weights, suffix: str, inputs: int, outputs: int) -> Layer:
    norm = _norm(weights.under(f"norm{suffix}"), inputs)
    convolve = _convolution(weights.under(f"conv{suffix}"), inputs, outputs)
    return lambda x: convolve(F.silu(norm(x), inplace=True))


def _residual(weights: Weights, inputs: int, outputs: int) -> Layer:
    first = _activated(weights, "1", inputs, outputs)
    second = _activated(weights, "2", outputs, outputs)
    shortcut = (
        _convolution(weights.under("nin_shortcut"), inputs, outputs, 1)
        if inputs != outputs
        else None
    )
    return lambda x: second(first(x)).add_(shortcut(x) if shortcut else x)


def _middle(weights: Weights, width: int) -> list[Layer]:
    norm = _norm(weights.under("attn_1.norm"), width)
    *projections, output = (
        _convolution(weights.under(f"attn_1.{n}"), width, width, 1) for n in (*"qkv", "proj_out")
    )

    def attend(x: Tensor) -> Tensor:
        normed = norm(x)
        query, key, value = (
            project(normed).flatten(2).mT[:, None].contiguous() for project in projections
        )
        return output(
            F.scaled_dot_product_attention(query, key, value)[:, 0].mT.reshape(x.shape)
        ).add_(x)

    return [
        _residual(weights.under("block_1"), width, width),
        attend,
        _residual(weights.under("block_2"), width, width),
    ]


def _through(layers: list[Layer], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return x


class Encoder:
    def __init__(self, weights: Weights) -> None:
        (widths, blocks) = _Geometry.of(weights)
        own = weights.under("encoder")
        self._dtype = weights.dtype
        self._layers = [_convolution(own.under("conv_in"), 3, inputs := widths[0])]
        for level, width in enumerate(widths):
            for block in range(blocks):
                self._layers.append(
                    _residual(own.under(f"down.{level}.block.{block}"), inputs, inputs := width)
                )
            if level < _LEVELS - 1:
                halve = _convolution(
                    own.under(f"down.{level}.downsample.conv"), width, width, stride=2
                )
                self._layers += [lambda x: F.pad(x, (0, 1, 0, 1)), halve]
        self._layers += [
            *_middle(own.under("mid"), inputs),
            _activated(own, "_out", inputs, 2 * _CHANNELS),
        ]

    def __call__(self, pixels: Tensor, noise: Tensor) -> Tensor:
        """[batch, height, width, 3] bytes and [batch, 16, height / 8, width / 8] -> [batch, rows,
        columns, 64]
        """
        moments = _through(self._layers, as_signal(pixels).permute(0, 3, 1, 2).to(self._dtype))
        mean, log_variance = moments.float().chunk(2, 1)
        latent = _SCALE * (mean + (log_variance / 2).exp() * noise - _SHIFT)
        return (
            latent.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).permute(0, 2, 4, 3, 5, 1).flatten(3)
        )


class Decoder:
    def __init__(self, weights: Weights) -> None:
        (widths, blocks) = _Geometry.of(weights)
        own = weights.under("decoder")
        self._dtype = weights.dtype
        self._layers = [_convolution(own.under("conv_in"), _CHANNELS, inputs := widths[-1])]
        self._layers += _middle(own.under("mid"), inputs)
        for level, width in reversed(list(enumerate(widths))):
            for block in range(blocks + 1):
                self._layers.append(
                    _residual(own.under(f"up.{level}.block.{block}"), inputs, inputs := width)
                )
            if level:
                smooth = _convolution(own.under(f"up.{level}.upsample.conv"), width, width)
                self._layers += [lambda x: F.interpolate(x, scale_factor=2.0), smooth]
        self._layers.append(_activated(own, "_out", inputs, 3))

    def __call__(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        """[batch, rows, columns, 64] -> [batch, height, width, 3] bytes, and whether each image was
        finite.
        """
        planes = (
            latent.unflatten(3, (2, 2, _CHANNELS))
            .permute(0, 5, 1, 3, 2, 4)
            .flatten(4)
            .flatten(2, 3)
        )
        signal = _through(self._layers, (planes / _SCALE + _SHIFT).to(self._dtype)).float()
        pixels = (
            ((signal * 0.5 + 0.5).clamp(0, 1) * 255)
            .to(torch.uint8)
            .permute(0, 2, 3, 1)
            .contiguous()
        )
        return pixels, signal.isfinite().flatten(1).all(1)
