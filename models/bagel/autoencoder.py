"""The two halves of FLUX's autoencoder."""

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
        """Reads the geometry from the tensors' shapes, since no config gives it.

        Without a weights file, it is the published geometry.
        """
        widths = []
        for level in range(_LEVELS):
            shape = weights.shape_of(f"encoder.down.{level}.block.0.conv1.bias")
            if not shape:
                return cls()
            widths.append(shape[0])

        blocks = 0
        while f"encoder.down.0.block.{blocks}.conv1.bias" in weights:
            blocks += 1
        return cls(tuple(widths), blocks)


def _convolution(
    weights: Weights, inputs: int, outputs: int, kernel: int = 3, stride: int = 1
) -> Layer:
    weight = weights.take("weight", outputs, inputs, kernel, kernel)
    bias = weights.take("bias", outputs)
    padding = kernel // 2 if stride == 1 else 0
    return lambda x: F.conv2d(x, weight, bias, stride, padding)


def _norm(weights: Weights, width: int) -> Layer:
    weight = weights.take("weight", width)
    bias = weights.take("bias", width)
    return lambda x: F.group_norm(x, 32, weight, bias, 1e-6)


def _norm_silu_conv(weights: Weights, suffix: str, inputs: int, outputs: int) -> Layer:
    norm = _norm(weights.under(f"norm{suffix}"), inputs)
    convolve = _convolution(weights.under(f"conv{suffix}"), inputs, outputs)
    return lambda x: convolve(F.silu(norm(x), inplace=True))


def _residual(weights: Weights, inputs: int, outputs: int) -> Layer:
    first = _norm_silu_conv(weights, "1", inputs, outputs)
    second = _norm_silu_conv(weights, "2", outputs, outputs)
    if inputs == outputs:
        return lambda x: second(first(x)).add_(x)
    shortcut = _convolution(weights.under("nin_shortcut"), inputs, outputs, 1)
    return lambda x: second(first(x)).add_(shortcut(x))


def _middle(weights: Weights, width: int) -> list[Layer]:
    norm = _norm(weights.under("attn_1.norm"), width)
    projections = [_convolution(weights.under(f"attn_1.{name}"), width, width, 1) for name in "qkv"]
    output = _convolution(weights.under("attn_1.proj_out"), width, width, 1)

    def attend(x: Tensor) -> Tensor:
        normed = norm(x)
        query, key, value = (
            project(normed).flatten(2).mT[:, None].contiguous() for project in projections
        )
        attended = F.scaled_dot_product_attention(query, key, value)
        return output(attended[:, 0].mT.reshape(x.shape)).add_(x)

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
        widths, blocks = _Geometry.of(weights)
        own = weights.under("encoder")
        self._dtype = weights.dtype

        inputs = widths[0]
        self._layers = [_convolution(own.under("conv_in"), 3, inputs)]
        for level, width in enumerate(widths):
            stage = own.under(f"down.{level}")
            for block in range(blocks):
                self._layers.append(_residual(stage.under(f"block.{block}"), inputs, width))
                inputs = width
            if level < _LEVELS - 1:
                halve = _convolution(stage.under("downsample.conv"), width, width, stride=2)
                self._layers += [lambda x: F.pad(x, (0, 1, 0, 1)), halve]
        self._layers += _middle(own.under("mid"), inputs)
        self._layers.append(_norm_silu_conv(own, "_out", inputs, 2 * _CHANNELS))

    def __call__(self, pixels: Tensor, noise: Tensor) -> Tensor:
        """Samples latent tokens, [batch, rows, columns, 64].

        `pixels` is [batch, height, width, 3] bytes. `noise` is [batch, 16, height / 8, width / 8].
        """
        moments = _through(self._layers, as_signal(pixels).permute(0, 3, 1, 2).to(self._dtype))
        mean, log_variance = moments.float().chunk(2, 1)
        latent = _SCALE * (mean + (log_variance / 2).exp() * noise - _SHIFT)
        # A token is a square of 2x2 latent pixels.
        squares = latent.unflatten(3, (-1, 2)).unflatten(2, (-1, 2))
        return squares.permute(0, 2, 4, 3, 5, 1).flatten(3)


class Decoder:
    def __init__(self, weights: Weights) -> None:
        widths, blocks = _Geometry.of(weights)
        own = weights.under("decoder")
        self._dtype = weights.dtype

        inputs = widths[-1]
        self._layers = [_convolution(own.under("conv_in"), _CHANNELS, inputs)]
        self._layers += _middle(own.under("mid"), inputs)
        for level, width in reversed(list(enumerate(widths))):
            stage = own.under(f"up.{level}")
            for block in range(blocks + 1):
                self._layers.append(_residual(stage.under(f"block.{block}"), inputs, width))
                inputs = width
            if level:
                smooth = _convolution(stage.under("upsample.conv"), width, width)
                self._layers += [lambda x: F.interpolate(x, scale_factor=2.0), smooth]
        self._layers.append(_norm_silu_conv(own, "_out", inputs, 3))

    def __call__(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        """Returns [batch, height, width, 3] bytes, and whether each image was finite.

        `latent` is [batch, rows, columns, 64].
        """
        squares = latent.unflatten(3, (2, 2, _CHANNELS))
        planes = squares.permute(0, 5, 1, 3, 2, 4).flatten(4).flatten(2, 3)
        signal = _through(self._layers, (planes / _SCALE + _SHIFT).to(self._dtype)).float()
        pixels = ((signal * 0.5 + 0.5).clamp(0, 1) * 255).to(torch.uint8)
        pixels = pixels.permute(0, 2, 3, 1).contiguous()
        return pixels, signal.isfinite().flatten(1).all(1)
