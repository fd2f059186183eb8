"""The blocks that every V-JEPA 2 network is made of, and its encoder."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from streamflow.checkpoints import Weights
from streamflow.engines import TokenStep
from streamflow.layers import EncoderBlock, EncoderNames, LayerNorm, Linear

EPS = 1e-6
PATCH = 16
TUBELET = 2
_MEAN = (0.485, 0.456, 0.406)
_STD = (0.229, 0.224, 0.225)


class Sizes(NamedTuple):
    width: int
    layers: int
    heads: int
    inner: int


def rotation(tokens: Tensor, side: int, head_size: int) -> Callable[[Tensor], Tensor]:
    """Returns the rotary embedding for rows with these indices in a grid of time, row and column.

    It is no true rotation: the two channels of a pair have different frequencies. The weights were
    trained that way.
    """
    size = head_size // 6 * 2
    pairs = size // 2
    exponents = torch.arange(size, device=tokens.device) % pairs
    frequencies = (exponents * (-math.log(10000) / pairs)).exp()
    places = torch.stack((tokens // side**2, tokens // side % side, tokens % side), 1)
    angles = (places[:, :, None] * frequencies).flatten(1)
    angles = F.pad(angles, (0, head_size - 3 * size))[:, None]
    signs = torch.arange(head_size, device=tokens.device) % 2 * 2 - 1
    cos = angles.cos()
    sin = angles.sin() * signs

    def rotate(x: Tensor) -> Tensor:
        swapped = x.unflatten(2, (-1, 2)).flip(3).flatten(2)
        return torch.addcmul(x * cos, swapped, sin).to(x.dtype)

    return rotate


class Stack:
    """Blocks and a final norm.

    Meta's files hold query, key and value as one tensor, and transformers' as three.
    """

    def __init__(
        self, blocks: Weights, norm: Weights, sizes: Sizes, side: int, fused: bool
    ) -> None:
        width = sizes.width
        self._side = side
        self._head_size = sizes.width // sizes.heads
        qkv = ("attn.qkv",) if fused else ("attention.query", "attention.key", "attention.value")
        output = "attn.proj" if fused else "attention.proj"
        names = EncoderNames(("norm1", "norm2"), qkv, output, ("mlp.fc1", "mlp.fc2"))
        self._blocks = [
            EncoderBlock(
                blocks.under(str(layer)),
                names,
                width=width,
                heads=sizes.heads,
                inner=sizes.inner,
                activation=F.gelu,
                eps=EPS,
            )
            for layer in range(sizes.layers)
        ]
        self._norm = LayerNorm.load(norm, width, EPS)

    def __call__(self, x: Tensor, tokens: Tensor, step: TokenStep | None = None) -> Tensor:
        """x: [batch, rows, width], or [rows, width] for an engine's `step`.

        `tokens` has each row's index in the grid.
        """
        rotate = rotation(tokens.flatten(), self._side, self._head_size)
        for layer, block in enumerate(self._blocks):
            x = block.cached(x, step, layer, rotate) if step else block(x, rotary=rotate)
        return self._norm(x)


class Encoder:
    def __init__(self, projection: Weights, stack: Stack, width: int) -> None:
        kernel = projection.take("weight", width, 3, TUBELET, PATCH, PATCH)
        self._embed = Linear(kernel.flatten(1), projection.take("bias", width))
        self._stack = stack
        self._mean = 255 * torch.tensor(_MEAN).to(projection.device)
        self._std = 255 * torch.tensor(_STD).to(projection.device)
        self._dtype = projection.dtype

    def __call__(self, pixels: Tensor, tokens: Tensor) -> Tensor:
        """Returns the latents of the patches that `tokens`, [batch, count], selects.

        `pixels` is [batch, frames, height, width, 3], from 0 to 255.
        """
        signal = ((pixels - self._mean) / self._std).to(self._dtype)
        cubes = signal.unflatten(3, (-1, PATCH)).unflatten(2, (-1, PATCH))
        cubes = cubes.unflatten(1, (-1, TUBELET))
        patches = cubes.permute(0, 1, 3, 5, 7, 2, 4, 6).flatten(4).flatten(1, 3)
        x = self._embed(patches.take_along_dim(tokens[:, :, None], 1))
        return self._stack(x, tokens).float()
