"""Positions on three axes: time, height and width.

They may be fractional, and are not the KV length.
"""

from typing import Any

import torch
from torch import Tensor

from streamflow import CheckpointError
from streamflow.layers import Rotary, rope_frequencies


def counting(count: int) -> Tensor:
    """[count, 3], as for text and audio."""
    return torch.arange(count, dtype=torch.float64)[:, None].expand(-1, 3)


def grid(groups: int, down: int, across: int, group_duration: float) -> Tensor:
    axes = [torch.arange(size, dtype=torch.float64) for size in (groups, down, across)]
    return torch.cartesian_prod(axes[0] * group_duration, *axes[1:])


def following(positions: Any) -> float:
    """Where the next row goes: just past the last one, which is furthest on every axis."""
    return float(max(positions[-1])) + 1


class ThreeAxisRope:
    """The axes take turns at the frequencies.

    Once height and width have had their shares, time has the rest.
    """

    def __init__(self, config: Any, device: torch.device) -> None:
        rope = config.rope_parameters
        if rope["rope_type"] != "default":
            raise CheckpointError(
                f"RoPE scaling of type {rope['rope_type']!r} is not supported for this model."
            )
        self._frequencies = rope_frequencies(rope["rope_theta"], config.head_dim, device)
        shares = rope["mrope_section"]
        axes = [
            index % 3 if index // 3 < shares[index % 3] else 0
            for index in range(config.head_dim // 2)
        ]
        self._axes = torch.tensor(axes).to(device)

    def __call__(self, positions: Tensor) -> Rotary:
        return Rotary(positions.index_select(1, self._axes) * self._frequencies)
