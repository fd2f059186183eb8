"""Rotary position embedding."""

import torch
from torch import Tensor

from ..kernels.rowwise import rotate_halves


def rope_frequencies(theta: float, size: int, device: torch.device) -> Tensor:
    """Radians for each position, for each of the `size / 2` pairs of channels."""
    return (1 / theta ** (torch.arange(0, size, 2) / size)).to(device)


class Rotary:
    """The half-split rotation for one step's rows, shared by its layers. It is computed in float32."""

    def __init__(self, angles: Tensor, scale: float = 1.0) -> None:
        """angles: [rows, head_size / 2] in float32. How positions become angles is the model's business."""
        cos, sin = angles.cos()[:, None] * scale, angles.sin()[:, None] * scale
        self._cos = torch.cat((cos, cos), -1)
        self._sin = torch.cat((-sin, sin), -1)

    def __call__(self, heads: Tensor) -> Tensor:
        """[rows, heads, head_size]"""
        return rotate_halves(heads, self._cos, self._sin)
