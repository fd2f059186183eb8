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
_MAX_ASPECT_RATIO = 16
"""A frame's longer edge over its shorter."""


def _read_frames(value: Any, max_frames: int) -> Iterable[Tensor]:
    """Reads one frame, or a list or array of frames. Each is decoded when it is needed."""
    several = isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim == 4)
    frames = value if several else [value]
    if not 0 < len(frames) <= max_frames:
        raise RequestError(f"Give 1 to {max_frames} frames, not {len(frames)}.")
    return (pixels(frame, "A frame") for frame in frames)


def read_clip(value: Any, facts: Mapping[str, Any]) -> list[Tensor]:
    """Reads a clip's frames. A video's file is sampled evenly.

    Each frame is scaled to a little over the encoder's size, and cropped to it.
    """
    size = facts["frame_size"]
    frames = _read_frames(value, MAX_FRAMES)
    if isinstance(value, bytes):
        video = Video(value)
        count = min(video.frame_count, facts["frames_per_clip"])
        indices = np.arange(count) * video.frame_count // count
        shown = video.frames_at((indices * video.seconds / video.frame_count).tolist())
        frames = (torch.from_numpy(np.array(frame)) for frame in shown)
    return [_cropped(frame, size) for frame in frames]


def _cropped(frame: Tensor, size: int) -> Tensor:
    edges = frame.shape[:2]
    if max(edges) > _MAX_ASPECT_RATIO * min(edges):
        raise RequestError(
            f"A frame is {edges[1]}x{edges[0]}; "
            f"one edge may be at most {_MAX_ASPECT_RATIO} times the other."
        )
    height, width = (size * 256 // 224 * edge // min(edges) for edge in edges)
    top, left = (round((edge - size) / 2) for edge in (height, width))
    scaled = resized(frame, height, width, antialias=True)
    return scaled[top : top + size, left : left + size].round().byte()


def read_views(value: Any, facts: Mapping[str, Any]) -> list[Tensor]:
    """Reads each frame's central square, for the world model."""
    views = []
    for frame in _read_frames(value, facts["max_frames"]):
        edges = frame.shape[:2]
        side = min(edges)
        top, left = ((edge - side) // 2 for edge in edges)
        square = frame[top : top + side, left : left + side]
        views.append(resized(square, facts["frame_size"], facts["frame_size"], antialias=False))
    return views
