"""Decoding and sizing the media in a request.

This runs in the front process, from what the encoders reported.
"""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from streamflow import RequestError
from streamflow.model import CONTEXT_FULL, AudioKind, MediaPart, Video, read_image

HEARD = AudioKind(16000)
_AUDIO_ROWS_PER_SECOND = 13
_WIDEST_ASPECT = 200
_MIN_VIDEO_FRAMES = 4
_VIDEO_FRAME_ROWS = (128, 768)

Media = dict[str, Any]
"""`kind`; `key`, a digest of the content; `samples` or `frames` or both; and for frames, the
`seconds` that each group of them lasts.
"""


def audio_media(samples: Tensor) -> Media:
    return _keyed(kind="audio", samples=samples)


class MediaReader:
    """For one request. It stops at the first part that cannot fit in the context, which bounds what
    it decodes.
    """

    def __init__(self, facts: Mapping[str, Any]) -> None:
        self._facts = facts
        self._rows = 0

    def __call__(self, part: MediaPart) -> Media:
        if part.kind == "audio":
            return audio_media(self._samples(part.data))
        if part.kind == "video":
            return self._video(part.data, part.options.get("use_audio") or False)
        image = read_image(part.data)
        least, most = self._facts["image_pixels"]
        size = self._fit(image, least, most, groups=1)
        return _keyed(kind="image", frames=_pixels(image, size)[None], seconds=0.0)

    def _samples(self, data: Any) -> Tensor:
        samples = HEARD.read(data)
        self._spend(len(samples) * _AUDIO_ROWS_PER_SECOND // HEARD.rate)
        return samples

    def _video(self, data: bytes, use_audio: Any) -> Media:
        if not isinstance(use_audio, bool):
            raise RequestError(f"`use_audio` must be true or false, not {use_audio!r:.80}.")
        video = Video(data)
        facts = self._facts
        each = facts["frames_per_group"]
        row_pixels = facts["pixels_per_side"] ** 2
        budget = facts["video_tokens"]
        fewest, most = _VIDEO_FRAME_ROWS
        wanted = min(
            max(video.seconds * facts["video_fps"] + 1e-3, _MIN_VIDEO_FRAMES), video.frame_count
        )
        # A long video first loses resolution, and then frames.
        groups = max(min(int(wanted) // each, budget // fewest), 1)
        most = min(most, budget // groups)
        count = groups * each
        size = None
        frames = []
        for image in video.frames_at([index * video.seconds / count for index in range(count)]):
            size = size or self._fit(
                image, min(fewest, most) * row_pixels, most * row_pixels, groups
            )
            frames.append(_pixels(image, size))
        sound = {"samples": self._samples(data)} if use_audio and video.has_sound else {}
        return _keyed(
            kind="video", frames=torch.stack(frames), seconds=video.seconds / groups, **sound
        )

    def _fit(self, image: Image.Image, least: int, most: int, groups: int) -> tuple[int, int]:
        """The nearest size in whole rows whose area is within the bounds."""
        sides = image.size
        unit = self._facts["pixels_per_side"]
        area = image.width * image.height
        if max(sides) > min(sides) * _WIDEST_ASPECT:
            raise RequestError(
                f"It is {sides[0]}x{sides[1]}; one side may be at most {_WIDEST_ASPECT} times the "
                "other."
            )
        across, down = (round(side / unit) for side in sides)
        if across * down * unit**2 < least:
            across, down = (math.ceil(side * math.sqrt(least / area) / unit) for side in sides)
        if across * down * unit**2 > most:
            across, down = (
                max(math.floor(side / math.sqrt(area / most) / unit), 1) for side in sides
            )
        self._spend(groups * across * down)
        return across * unit, down * unit

    def _spend(self, rows: int) -> None:
        self._rows += rows + 2
        if self._rows >= (context := self._facts["context_size"]):
            raise RequestError(
                f"With this part the media take {self._rows} tokens, and the context has "
                f"{context}.",
                code=CONTEXT_FULL,
            )


def _pixels(image: Image.Image, size: tuple[int, int]) -> Tensor:
    return torch.from_numpy(np.array(image.resize(size, Image.Resampling.BICUBIC)))


def _keyed(**media: Any) -> Media:
    digest = hashlib.blake2b(digest_size=16)
    for name, value in media.items():
        digest.update(repr((name, value.shape if isinstance(value, Tensor) else value)).encode())
        if isinstance(value, Tensor):
            digest.update(value.contiguous().numpy().data)
    return media | {"key": digest.digest()}
