"""From a client's video or frames to the encoder's pixels. It runs in the front process."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from streamflow import RequestError
from streamflow.model import Video

from ..common.arrays import pixels, resized

MAX_FRAMES = 256
_WIDEST = 16
"""A frame's longer edge over its shorter."""


def _each(value: Any, most: int) -> Iterable[Tensor]:
    several = isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim == 4)
    if several and not 0 < len(value) <= most:
        raise RequestError(f"Give 1 to {most} frames, not {len(value)}.")
    return (pixels(frame, "A frame") for frame in (value if several else [value]))


def read_clip(value: Any, facts: Mapping[str, Any]) -> list[Tensor]:
    """A video's file is sampled evenly.

    Each frame is scaled to a little over the encoder's size, and cropped to it.
    """
    size = facts["frame_size"]
    frames = _each(value, MAX_FRAMES)
    if isinstance(value, bytes):
        count = min((video := Video(value)).frame_count, facts["frames_per_clip"])
        indices = np.arange(count) * video.frame_count // count
        shown = video.frames_at((indices * video.seconds / video.frame_count).tolist())
        frames = (torch.from_numpy(np.array(frame)) for frame in shown)
    return [_cropped(frame, size) for frame in frames]


def _cropped(frame: Tensor, size: int) -> Tensor:
    edges = frame.shape[:2]
    if max(edges) > _WIDEST * min(edges):
        raise RequestError(
            f"A frame is {edges[1]}x{edges[0]}; one edge may be at most {_WIDEST} times the other."
        )
    height, width = (size * 256 // 224 * edge // min(edges) for edge in edges)
    top, left = (round((edge - size) / 2) for edge in (height, width))
    return (
        resized(frame, height, width, antialias=True)[top : top + size, left : left + size]
        .round()
        .byte()
    )


def read_views(value: Any, facts: Mapping[str, Any]) -> list[Tensor]:
    """For the world model: each frame's central square."""
    views = []
    for frame in _each(value, facts["most_frames"]):
        side = min(edges := frame.shape[:2])
        top, left = ((edge - side) // 2 for edge in edges)
        square = frame[top : top + side, left : left + side]
        views.append(resized(square, facts["frame_size"], facts["frame_size"], antialias=False))
    return views
