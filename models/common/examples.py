"""Inputs for the tasks' example requests."""

import io

import numpy as np
from PIL import Image

from streamflow import Audio


def _picture() -> bytes:
    pixels = (np.arange(64 * 96 * 3) * 7 % 251).astype(np.uint8).reshape(64, 96, 3)
    Image.fromarray(pixels).save(file := io.BytesIO(), "BMP")
    return file.getvalue()


_SECONDS = np.arange(24000) / 16000

QUESTION = "Why is the sky blue on a clear day, and red at sunset?"
WHISTLE = Audio(
    (np.sin(2 * np.pi * (300 + 400 * _SECONDS) * _SECONDS) / 4).astype(np.float32), 16000
)
PICTURE = _picture()
BRIEFLY = {"max_tokens": 12}
