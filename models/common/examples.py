"""Inputs for the tasks' example requests."""

import io

import numpy as np
from PIL import Image

from streamflow import Audio


def _picture() -> bytes:
    pixels = (np.arange(64 * 96 * 3) * 7 % 251).astype(np.uint8).reshape(64, 96, 3)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "BMP")
    return file.getvalue()


def _whistle() -> Audio:
    seconds = np.arange(24000) / 16000
    samples = np.sin(2 * np.pi * (300 + 400 * seconds) * seconds) / 4
    return Audio(samples.astype(np.float32), 16000)


QUESTION = "Why is the sky blue on a clear day, and red at sunset?"
WHISTLE = _whistle()
PICTURE = _picture()
SHORT_REPLY = {"max_tokens": 12}
