"""Code2Wav's network, as a function of a few frames and the state that earlier frames left."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from streamflow.checkpoints import Weights
from streamflow.layers import (
    MLP,
    Conv1d,
    Decoder,
    Embedding,
    LayerNorm,
    LocalAttention,
    Rotary,
    Snake,
    rope_frequencies,
)

from ..common.decoders import decoder_config

_KERNEL = 7
_DILATIONS = (1, 3, 9)


class _Tails:
    """The convolutions' streaming state during one step.

    A convolution's tail is its last few inputs. All the tails are kept end to end in one tensor.
    """

    def __init__(self, stored: Tensor, started: Tensor) -> None:
        self._stored = stored
        self._started = started.view(-1, 1, 1)
        self._offset = 0
        self.updated: list[Tensor] = []

    def extend(self, x: Tensor, length: int, lag: int) -> Tensor:
        """Returns `x`, [batch, time, channels], after `length` earlier inputs, and keeps its tail.

        A stream's first `lag` inputs count as zeros.
        """
        batch, _, channels = x.shape
        start = self._offset
        self._offset += length * channels
        tail = self._stored[:, start : self._offset].view(batch, length, channels)
        joined = torch.cat((tail, x), 1)
        if lag:
            joined[:, length : length + lag].mul_(self._started)
        self.updated.append(joined[:, -length:].flatten(1))
        return joined


Layer = Callable[[Tensor, _Tails], Tensor]


class _Builder:
    """Makes the convolutional layers, in the order in which they run.

    The reference trims the start of each overlapping transposed convolution's output. Here those
    samples are computed, so that a first chunk has the shape of any other; later layers see them as
    zeros, and the caller drops them.
    """

    def __init__(self) -> None:
        self.lag = 0
        self.tail_values = 0

    def causal(self, weight: Tensor, bias: Tensor, dilation: int = 1, groups: int = 1) -> Layer:
        convolve = Conv1d(weight, bias, dilation=dilation, groups=groups)
        lag = self.lag
        length = (weight.shape[2] - 1) * dilation
        self.tail_values += length * weight.shape[1] * groups
        return lambda x, tails: convolve(tails.extend(x, length, lag) if length else x)

    def convolution(
        self, weights: Weights, inputs: int, outputs: int, kernel: int, dilation: int = 1
    ) -> Layer:
        weight = weights.take("weight", outputs, inputs, kernel)
        return self.causal(weight, weights.take("bias", outputs), dilation)

    def upsampler(
        self, weights: Weights, inputs: int, outputs: int, stride: int, overlap: bool
    ) -> Layer:
        """A transposed convolution, as a causal one that makes `stride` samples side by side."""
        taps = 2 if overlap else 1
        weight = weights.take("weight", inputs, outputs, taps * stride)
        weight = weight.view(inputs, outputs, taps, stride)
        weight = weight.permute(3, 1, 0, 2).flip(3).reshape(stride * outputs, inputs, taps)
        convolve = self.causal(weight, weights.take("bias", outputs).repeat(stride))
        if overlap:
            self.lag += 1
        self.lag *= stride
        return lambda x, tails: convolve(x, tails).reshape(len(x), -1, outputs)

    def conv_next(self, weights: Weights, width: int) -> Layer:
        kernel = weights.take("dwconv.conv.weight", width, 1, _KERNEL)
        bias = weights.take("dwconv.conv.bias", width)
        convolve = self.causal(kernel, bias, groups=width)
        norm = LayerNorm.load(weights.under("norm"), width, 1e-6)
        scale = weights.take("gamma", width)
        mlp = MLP(weights, ("pwconv1", "pwconv2"), (width, 4 * width, width), F.gelu)
        return lambda x, tails: x.addcmul(mlp(norm(convolve(x, tails))), scale)

    def snake(self, weights: Weights, width: int) -> Layer:
        snake = Snake(weights.take("alpha", width).exp(), weights.take("beta", width).exp())
        return lambda x, tails: snake(x)

    def residual(self, weights: Weights, width: int, dilation: int) -> Layer:
        layers = [
            self.snake(weights.under("act1"), width),
            self.convolution(weights.under("conv1.conv"), width, width, _KERNEL, dilation),
            self.snake(weights.under("act2"), width),
            self.convolution(weights.under("conv2.conv"), width, width, 1),
        ]
        return lambda x, tails: _through(layers, x, tails).add_(x)


def _through(layers: list[Layer], x: Tensor, tails: _Tails) -> Tensor:
    for layer in layers:
        x = layer(x, tails)
    return x


def _convolutional_layers(
    build: _Builder, weights: Weights, config: Any, width: int
) -> list[Layer]:
    """Builds the layers that take the transformer's output, of this `width`, to samples."""
    layers = []
    for index, stride in enumerate(config.upsampling_ratios):
        stage = weights.under(f"upsample.{index}")
        layers.append(build.upsampler(stage.under("0.conv"), width, width, stride, overlap=False))
        layers.append(build.conv_next(stage.under("1"), width))

    decoder = weights.under("decoder")
    layers.append(build.convolution(decoder.under("0.conv"), width, config.decoder_dim, _KERNEL))
    width = config.decoder_dim
    for index, stride in enumerate(config.upsample_rates, 1):
        stage = decoder.under(f"{index}.block")
        halved = width // 2
        layers.append(build.snake(stage.under("0"), width))
        layers.append(build.upsampler(stage.under("1.conv"), width, halved, stride, overlap=True))
        width = halved
        for unit, dilation in enumerate(_DILATIONS, 2):
            layers.append(build.residual(stage.under(str(unit)), width, dilation))

    stages = len(config.upsample_rates)
    layers.append(build.snake(decoder.under(str(stages + 1)), width))
    layers.append(build.convolution(decoder.under(f"{stages + 2}.conv"), width, 1, _KERNEL))
    return layers


class Vocoder:
    """A sliding-window transformer, then causal convolutions. The caller keeps the state."""

    def __init__(self, weights: Weights, config: Any) -> None:
        weights = weights.under("code2wav")
        config = config.code2wav_config
        self._shape = shape = decoder_config(config, layer_scale=True)
        self.groups = config.num_quantizers
        self._past_frames = config.sliding_window - 1
        self._embed = Embedding(
            weights.under("code_embedding"), self.groups * config.codebook_size, shape.width
        )
        self._code_offsets = torch.arange(self.groups, device=weights.device) * config.codebook_size
        self._transformer = Decoder(weights.under("pre_transformer"), shape)
        self._frequencies = rope_frequencies(
            config.rope_parameters["rope_theta"], shape.head_size, weights.device
        )

        build = _Builder()
        self._layers = _convolutional_layers(build, weights, config, shape.width)
        self.lag = build.lag
        """How many samples at the start of a stream's first chunk are no part of the sound."""
        entries = (shape.layers, self._past_frames, 2, shape.kv_heads, shape.head_size)
        self.first_state = (
            torch.zeros((), dtype=torch.int64, device=weights.device),
            torch.zeros(entries, dtype=weights.dtype, device=weights.device),
            torch.zeros(build.tail_values, dtype=weights.dtype, device=weights.device),
        )

    def __call__(
        self, codes: Tensor, before: Tensor, entries: Tensor, tails: Tensor
    ) -> tuple[Tensor, ...]:
        """Decodes `codes`, [batch, frames, groups]. Returns [batch, samples], then the next state.

        The state is the number of frames `before` these, the KV `entries`, and the `tails`.
        """
        batch, frames, _ = codes.shape
        x = self._embed(codes + self._code_offsets).mean(2).flatten(0, 1)
        positions = before[:, None] + torch.arange(frames, device=codes.device)
        entries = F.pad(entries.transpose(0, 1), (0, 0, 0, 0, 0, 0, 0, frames)).contiguous()
        attention = LocalAttention(
            entries, self._past_frames, frames, first=self._past_frames - before
        )
        x = self._transformer(x, attention, Rotary(positions.view(-1, 1) * self._frequencies))

        state = _Tails(tails, before > 0)
        x = _through(self._layers, x.view(batch, frames, -1), state)
        samples = x.flatten(1).float().clamp(-1, 1)
        next_entries = entries[:, :, frames:].transpose(0, 1)
        return samples, before + frames, next_entries, torch.cat(state.updated, 1)
