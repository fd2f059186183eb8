"""Rotary position embedding."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels.rowwise import norm_and_rotate, rotate_halves


def rope_frequencies(theta: float, size: int, device: torch.device) -> Tensor:
    """Returns the radians per position of each of the `size / 2` pairs of channels."""
    return (1 / theta ** (torch.arange(0, size, 2) / size)).to(device)


class Rotary:
    """The half-split rotation for one step's rows, shared by its layers.

    It is computed in float32.
    """

    def __init__(self, angles: Tensor, scale: float = 1.0) -> None:
        """`angles` is [rows, head_size / 2] in float32. The model makes them from its positions."""
        cos = angles.cos()[:, None]
        sin = angles.sin()[:, None]
        if scale != 1:
            cos = cos * scale
            sin = sin * scale
        self._cos = torch.cat((cos, cos), -1)
        self._sin = torch.cat((-sin, sin), -1)

    def __call__(self, heads: Tensor) -> Tensor:
        """Rotates [rows, heads, head_size]."""
        return rotate_halves(heads, self._cos, self._sin)

    def of_rows(self, rows: Tensor) -> "Rotary":
        """Returns the rotation for only these rows."""
        chosen = copy.copy(self)
        chosen._cos = self._cos[rows]
        chosen._sin = self._sin[rows]
        return chosen

    def after_norms(
        self, heads: Tensor, queries: int, weights: Sequence[Tensor], eps: float
    ) -> tuple[Tensor, Tensor]:
        """Applies an RMS norm and then the rotation, and returns the queries and the keys.

        The first `queries` heads are the queries. `weights` holds their norm's, then the keys'.
        """
        return norm_and_rotate(heads, queries, weights[0], weights[1], eps, self._cos, self._sin)
