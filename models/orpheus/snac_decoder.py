"""SNAC's decoder, on a window of frames."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from streamflow import CheckpointError
from streamflow.checkpoints import Weights, read_json
from streamflow.layers import Conv1d, Linear, Snake, hashed_normal

RATE = 24000
SLOTS = 7
CODES = 4096
SAMPLES_PER_FRAME = 2048
CONTEXT_FRAMES = 3
"""A sample depends on no frame further away."""

_GEOMETRY = {
    "sampling_rate": RATE,
    "decoder_rates": [8, 8, 4, 2],
    "vq_strides": [4, 2, 1],
    "codebook_size": CODES,
}
_GEOMETRY |= {"attn_window_size": None, "noise": True, "depthwise": True}
_STEPS_PER_FRAME = 4
_DILATIONS = (1, 3, 9)
_KERNEL = 7
_REACH = _KERNEL // 2


def read_snac_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "config.json")
    for key, value in _GEOMETRY.items():
        if config.get(key, "nothing") != value:
            raise CheckpointError(
                f"{folder} has {key} {config.get(key, 'missing')}; Orpheus's SNAC has {value}."
            )
    return config


def _folded(weights: Weights, *shape: int) -> Tensor:
    """A weight from its norm and direction, in torch's present or former spelling."""
    names = (
        ("weight_g", "weight_v")
        if "weight_g" in weights
        else [f"parametrizations.weight.original{n}" for n in "01"]
    )
    norm = weights.take(names[0], shape[0], 1, 1)
    direction = weights.take(names[1], *shape)
    return norm * direction / direction.norm(dim=(1, 2), keepdim=True)


def _pointwise(weights: Weights, inputs: int, outputs: int, bias: bool = True) -> Linear:
    return Linear(
        _folded(weights, outputs, inputs, 1)[:, :, 0],
        weights.take("bias", outputs) if bias else None,
    )


def _depthwise(weights: Weights, width: int, dilation: int = 1) -> Conv1d:
    return Conv1d(
        _folded(weights, width, 1, _KERNEL),
        weights.take("bias", width),
        dilation=dilation,
        groups=width,
    )


def _snake(weights: Weights, width: int) -> Snake:
    alpha = weights.take("alpha", 1, width, 1).flatten()
    return Snake(alpha, alpha)


def _middle(x: Tensor, length: int) -> Tensor:
    return x.narrow(1, (x.shape[1] - length) // 2, length)


class _Block:
    def __init__(self, weights: Weights, inputs: int, stride: int) -> None:
        self.stride = stride
        width = inputs // 2
        self._snake = _snake(weights.under("0"), inputs)
        kernel = _folded(weights.under("1"), inputs, width, 2 * stride)
        bias = weights.take("1.bias", width)
        self._upsample = Conv1d(kernel, bias, stride=stride, transposed=True)
        self._noise_gain = _pointwise(weights.under("2.linear"), width, width, bias=False)
        units = [
            (weights.under(f"{index}.block"), dilation)
            for index, dilation in enumerate(_DILATIONS, 3)
        ]
        self._units = [
            (
                _snake(unit.under("0"), width),
                _depthwise(unit.under("1"), width, dilation),
                _snake(unit.under("2"), width),
                _pointwise(unit.under("3"), width, width),
            )
            for unit, dilation in units
        ]

    def __call__(self, x: Tensor, real: Tensor, noise: Tensor) -> Tensor:
        """`real` and `noise` cover the upsampled steps that are needed.

        Each convolution uses some up.
        """
        x = _middle(self._upsample(self._snake(x)), real.shape[1]).contiguous()
        x = x.addcmul_(self._noise_gain(x), noise).mul_(real)
        for before, convolve, after, mix in self._units:
            change = mix(after(convolve(before(x))))
            x = change.add_(_middle(x, change.shape[1])).mul_(_middle(real, change.shape[1]))
        return x


class SnacDecoder:
    """It computes the context only as far as each layer needs it, which at the higher rates is very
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
            _folded(layers.under("7"), 1, width >> 4, _KERNEL), layers.take("7.bias", 1)
        )
        self._margins: list[int] = []
        needed = _REACH
        for block in reversed(self._blocks):
            self._margins.insert(0, needed + _REACH * sum(_DILATIONS))
            needed = -(-(self._margins[0] + block.stride // 2) // block.stride)
        weights.finish(ignore=["encoder.*", "quantizer.*.in_proj.*"])

    def __call__(self, codes: Tensor, place: Tensor, loudness: Tensor) -> Tensor:
        """[batch, frames, slots] -> [batch, samples] for all but the `CONTEXT_FRAMES` at each end.

        place: [batch, (the first such frame's index in its passage, where the known frames end, a
        key for noise)]. Whatever lies outside the known frames counts as the zeros with which whole
        decoding pads.
        """
        first, end, key = place[:, :, None].unbind(1)
        frames = codes.shape[1] - 2 * CONTEXT_FRAMES
        rate = _STEPS_PER_FRAME

        def steps(margin: int) -> tuple[Tensor, Tensor]:
            indices = first * rate + torch.arange(
                -margin, frames * rate + margin, device=codes.device
            )
            return indices, ((indices >= 0) & (indices < end * rate))[:, :, None].to(loudness.dtype)

        halves = codes[:, :, 1:].unflatten(2, (2, 3))
        levels = codes[:, :, 0], halves[..., 0].flatten(1), halves[..., 1:].flatten(1)
        coarse, middle, fine = (
            project(table[ids])
            for ids, table, project in zip(levels, self._codebooks, self._projections, strict=True)
        )
        latents = (coarse.repeat_interleave(2, 1) + middle).repeat_interleave(2, 1) + fine
        real = steps(CONTEXT_FRAMES * rate)[1].to(latents.dtype)
        x = self._widen(self._first(latents * real)) * real[:, _REACH:-_REACH]
        for number, (block, margin) in enumerate(zip(self._blocks, self._margins, strict=True)):
            rate *= block.stride
            indices, real = steps(margin)
            noise = hashed_normal(key, indices * len(self._blocks) + number) * loudness[:, None]
            x = block(x, real.to(x.dtype), noise[:, :, None].to(x.dtype))
        return self._last(self._snake(x))[:, :, 0].float().tanh()
