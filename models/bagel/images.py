"""From an image's file to the pixels that the VAE and the ViT take.

It runs in the front process.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from streamflow import RequestError
from streamflow.model import CONTEXT_FULL, MediaPart, read_image

_MAX_PIXELS = 1_806_336
MAX_IMAGES = 32


class Limits(NamedTuple):
    longest: int
    shortest: int
    stride: int

    def fit(self, width: int, height: int) -> tuple[int, int]:
        """Returns the new size by the published rule, with its roundings in their order."""

        def scaled(scale: float) -> tuple[int, int]:
            across, down = (
                max(round(round(edge * scale) / self.stride), 1) * self.stride
                for edge in (width, height)
            )
            return across, down

        shrink = min(self.longest / max(width, height), 1)
        width, height = scaled(max(shrink, self.shortest / min(width, height)))
        if width * height > _MAX_PIXELS:
            width, height = scaled(_MAX_PIXELS / (width * height))
        if max(width, height) > self.longest:
            width, height = scaled(self.longest / max(width, height))
        return width, height


@dataclass(frozen=True)
class Picture:
    """An image at the two sizes that the model reads, each [height, width, 3] bytes."""

    for_vae: Tensor
    for_vit: Tensor


class PictureReader:
    """Decodes and resizes the images of one request, and limits their number."""

    def __init__(self, facts: Mapping[str, Any]) -> None:
        self._stages = [Limits(*each) for each in facts.get("resizes", ())]
        self._count = 0

    def __call__(self, part: MediaPart) -> Picture:
        if part.kind != "image" or not self._stages:
            raise RequestError(f"What is being served takes no {part.kind}.")
        self._count += 1
        if self._count > MAX_IMAGES:
            raise RequestError(f"A request may have only {MAX_IMAGES} images.", code=CONTEXT_FULL)
        image = read_image(part.data)
        stages = []
        for limits in self._stages:
            image = image.resize(limits.fit(*image.size), Image.Resampling.BICUBIC)
            stages.append(torch.from_numpy(np.array(image)))
        return Picture(*stages)


def as_signal(pixels: Tensor) -> Tensor:
    """Scales bytes to floats from -1 to 1."""
    return pixels.float() / 127.5 - 1
