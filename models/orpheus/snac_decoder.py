"""SNAC's decoder, on a window of frames."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from streamflow import CheckpointError
from streamflow.checkpoints import Weights, read_json
from streamflow.layers import Conv1d, Linear, Snake, hashed_normal

RATE = 24000
SLOTS = 7
"""The number of codes in a frame."""
CODES = 4096
"""The size of each codebook."""
SAMPLES_PER_FRAME = 2048
CONTEXT_FRAMES = 3
"""The receptive field: a sample depends on no frame further away than this."""

_REQUIRED_CONFIG = {
    "sampling_rate": RATE,
    "decoder_rates": [8, 8, 4, 2],
    "vq_strides": [4, 2, 1],
    "codebook_size": CODES,
    "attn_window_size": None,
    "noise": True,
    "depthwise": True,
}
_STEPS_PER_FRAME = 4
_DILATIONS = (1, 3, 9)
_KERNEL = 7
_REACH = _KERNEL // 2


def read_snac_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "config.json")
    for key, value in _REQUIRED_CONFIG.items():
        if config.get(key, "nothing") != value:
            raise CheckpointError(
                f"{folder} has {key} {config.get(key, 'missing')}; Orpheus's SNAC has {value}."
            )
    return config


def _weight_normed(weights: Weights, *shape: int) -> Tensor:
    """Builds a weight from its norm and direction, under torch's present or former names."""
    if "weight_g" in weights:
        norm = weights.take("weight_g", shape[0], 1, 1)
        direction = weights.take("weight_v", *shape)
    else:
        norm = weights.take("parametrizations.weight.original0", shape[0], 1, 1)
        direction = weights.take("parametrizations.weight.original1", *shape)
    return norm * direction / direction.norm(dim=(1, 2), keepdim=True)


def _pointwise(weights: Weights, inputs: int, outputs: int, bias: bool = True) -> Linear:
    return Linear(
        _weight_normed(weights, outputs, inputs, 1)[:, :, 0],
        weights.take("bias", outputs) if bias else None,
    )


def _depthwise(weights: Weights, width: int, dilation: int = 1) -> Conv1d:
    return Conv1d(
        _weight_normed(weights, width, 1, _KERNEL),
        weights.take("bias", width),
        dilation=dilation,
        groups=width,
    )


def _snake(weights: Weights, width: int) -> Snake:
    alpha = weights.take("alpha", 1, width, 1).flatten()
    return Snake(alpha, alpha)


def _centre_crop(x: Tensor, length: int) -> Tensor:
    return x.narrow(1, (x.shape[1] - length) // 2, length)


class _Block:
    """Upsamples, adds noise, and applies three dilated residual units."""

    def __init__(self, weights: Weights, inputs: int, stride: int) -> None:
        self.stride = stride
        width = inputs // 2
        self._snake = _snake(weights.under("0"), inputs)
        kernel = _weight_normed(weights.under("1"), inputs, width, 2 * stride)
        bias = weights.take("1.bias", width)
        self._upsample = Conv1d(kernel, bias, stride=stride, transposed=True)
        self._noise_gain = _pointwise(weights.under("2.linear"), width, width, bias=False)
        self._units = []
        for index, dilation in enumerate(_DILATIONS, 3):
            unit = weights.under(f"{index}.block")
            before = _snake(unit.under("0"), width)
            convolve = _depthwise(unit.under("1"), width, dilation)
            after = _snake(unit.under("2"), width)
            mix = _pointwise(unit.under("3"), width, width)
            self._units.append((before, convolve, after, mix))

    def __call__(self, x: Tensor, real: Tensor, noise: Tensor) -> Tensor:
        """Runs the block. `real` and `noise` cover the upsampled steps that are needed.

        Each convolution uses up some of those steps at both ends.
        """
        x = _centre_crop(self._upsample(self._snake(x)), real.shape[1]).contiguous()
        x = x.addcmul_(self._noise_gain(x), noise).mul_(real)
        for before, convolve, after, mix in self._units:
            change = mix(after(convolve(before(x))))
            length = change.shape[1]
            x = change.add_(_centre_crop(x, length)).mul_(_centre_crop(real, length))
        return x


class SnacDecoder:
    """Decodes a window of frames to the same samples as decoding the whole passage would.

    It computes the context only as far as each layer needs it, which at the higher rates is very
    little.
    """

    def __init__(self, weights: Weights, config: dict[str, Any]) -> None:
        latent = config.get("latent_dim") or config["encoder_dim"] << len(config["encoder_rates"])
        width = config["decoder_dim"]
        size = config["codebook_dim"]
        levels = [weights.under(f"quantizer.quantizers.{level}") for level in range(3)]
        self._codebooks = [level.take("codebook.weight", CODES, size) for level in levels]
        self._projections = [_pointwise(level.under("out_proj"), size, latent) for level in levels]

        layers = weights.under("decoder.model")
        self._first = _depthwise(layers.under("0"), latent)
        self._widen = _pointwise(layers.under("1"), latent, width)
        rates = enumerate(config["decoder_rates"])
        self._blocks = [
            _Block(layers.under(f"{2 + n}.block"), width >> n, stride) for n, stride in rates
        ]
        self._snake = _snake(layers.under("6"), width >> 4)
        self._last = Conv1d(
            _weight_normed(layers.under("7"), 1, width >> 4, _KERNEL), layers.take("7.bias", 1)
        )

        # How many extra steps each block must compute on each side, from the last block back.
        self._margins: list[int] = []
        needed = _REACH
        for block in reversed(self._blocks):
            margin = needed + _REACH * sum(_DILATIONS)
            self._margins.insert(0, margin)
            needed = math.ceil((margin + block.stride // 2) / block.stride)
        weights.finish(ignore=["encoder.*", "quantizer.*.in_proj.*"])

    def __call__(self, codes: Tensor, position: Tensor, noise_gain: Tensor) -> Tensor:
        """Decodes [batch, frames, slots] to [batch, samples], less `CONTEXT_FRAMES` at each end.

        `position` is [batch, 3]: the index in its passage of the first decoded frame, the index at
        which the known frames end, and a key for the noise. Whatever lies outside the known frames
        counts as zeros, as the padding does when a whole passage is decoded.
        """
        first, end, key = position[:, :, None].unbind(1)
        frames = codes.shape[1] - 2 * CONTEXT_FRAMES
        rate = _STEPS_PER_FRAME

        def steps(margin: int) -> tuple[Tensor, Tensor]:
            """Returns the steps' indices at the current rate, and a mask of the known ones."""
            offsets = torch.arange(-margin, frames * rate + margin, device=codes.device)
            indices = first * rate + offsets
            is_known = (indices >= 0) & (indices < end * rate)
            return indices, is_known[:, :, None].to(noise_gain.dtype)

        latents = self._dequantise(codes)
        real = steps(CONTEXT_FRAMES * rate)[1].to(latents.dtype)
        x = self._widen(self._first(latents * real)) * real[:, _REACH:-_REACH]
        for number, (block, margin) in enumerate(zip(self._blocks, self._margins, strict=True)):
            rate *= block.stride
            indices, real = steps(margin)
            noise = hashed_normal(key, indices * len(self._blocks) + number) * noise_gain[:, None]
            x = block(x, real.to(x.dtype), noise[:, :, None].to(x.dtype))
        return self._last(self._snake(x))[:, :, 0].float().tanh()

    def _dequantise(self, codes: Tensor) -> Tensor:
        """Sums a frame's one coarse, two middle and four fine codes into four latent steps."""
        halves = codes[:, :, 1:].unflatten(2, (2, 3))
        levels = (codes[:, :, 0], halves[..., 0].flatten(1), halves[..., 1:].flatten(1))
        coarse, middle, fine = (
            project(table[ids])
            for ids, table, project in zip(levels, self._codebooks, self._projections, strict=True)
        )
        return (coarse.repeat_interleave(2, 1) + middle).repeat_interleave(2, 1) + fine
