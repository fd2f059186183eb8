"""Rotary position embedding."""

import torch
from torch import Tensor

from ..kernels.rowwise import rotate_halves


class Rotary:
    """The half-split rotation for one step's rows, shared by its layers."""

    def __init__(self, angles: Tensor, dtype: torch.dtype, scale: float = 1.0) -> None:
        """angles: [rows, head_size / 2] in float32. How positions become angles is the model's business."""
        cos, sin = angles.cos()[:, None] * scale, angles.sin()[:, None] * scale
        self._cos = torch.cat((cos, cos), -1).to(dtype)
        self._sin = torch.cat((-sin, sin), -1).to(dtype)

    def __call__(self, heads: Tensor) -> Tensor:
        """[rows, heads, head_size]"""
        return rotate_halves(heads, self._cos, self._sin)
