"""Positions on three axes: time, height and width.

They may be fractional, and are not the KV length.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from streamflow import CheckpointError
from streamflow.layers import Rotary, rope_frequencies

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def sequential_positions(count: int) -> Tensor:
    """Returns [count, 3] positions that count up on all three axes, as text and audio do."""
    return torch.arange(count, dtype=torch.float64)[:, None].expand(-1, 3)


def grid(groups: int, down: int, across: int, group_duration: float) -> Tensor:
    axes = [torch.arange(size, dtype=torch.float64) for size in (groups, down, across)]
    return torch.cartesian_prod(axes[0] * group_duration, *axes[1:])


def next_position(positions: Any) -> float:
    """Returns the next row's position: just past the last row, which is furthest on every axis."""
    return float(max(positions[-1])) + 1


class ThreeAxisRope:
    """Interleaved M-RoPE: the three axes take turns at the frequencies.

    Once height and width have had their shares, time has the rest.
    """

    def __init__(self, config: "PreTrainedConfig", device: torch.device) -> None:
        rope = config.rope_parameters
        if rope["rope_type"] != "default":
            raise CheckpointError(
                f"RoPE scaling of type {rope['rope_type']!r} is not supported for this model."
            )
        self._frequencies = rope_frequencies(rope["rope_theta"], config.head_dim, device)
        shares = rope["mrope_section"]
        axes = []
        for index in range(config.head_dim // 2):
            turn, axis = divmod(index, 3)
            axes.append(axis if turn < shares[axis] else 0)
        self._axes = torch.tensor(axes).to(device)

    def __call__(self, positions: Tensor) -> Rotary:
        return Rotary(positions.index_select(1, self._axes) * self._frequencies)
