"""Numbers and pictures that a client sends as arrays."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from streamflow import RequestError
from streamflow.model import read_image


def numbers(value: Any, name: str) -> Tensor:
    """From an array, a list or a number, in float64."""
    try:
        array = np.array(value)
    except ValueError:
        raise RequestError(f"{name} has rows of unequal lengths.") from None
    if array.dtype.kind not in "iuf":
        raise RequestError(f"{name} must be numbers, not {value!r:.60}.")
    if not (np.abs(array := array.astype(np.float64)) < np.finfo(np.float32).max).all():
        raise RequestError(f"{name} has a value that is not finite.")
    return torch.from_numpy(array)


def pixels(value: Any, name: str) -> Tensor:
    """[height, width, 3] from 0 to 255. It takes a file, or an array of bytes or of floats from 0
    to 1.
    """
    array = np.array(read_image(value)) if isinstance(value, bytes) else value
    if not (
        isinstance(array, np.ndarray) and array.ndim == 3 and array.size and 3 in array.shape[::2]
    ):
        found = (
            f"has the shape {array.shape}" if isinstance(array, np.ndarray) else f"is {value!r:.60}"
        )
        raise RequestError(
            f"{name} must be an image's file, or an RGB array with its channels first or last. "
            f"It {found}."
        )
    array = array if array.shape[2] == 3 else array.transpose(1, 2, 0)
    if array.dtype == np.uint8:
        return torch.from_numpy(array.copy())
    if not (array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1):
        raise RequestError(f"{name} must hold bytes, or finite floats from 0 to 1.")
    return torch.from_numpy(array.astype(np.float32) * 255)


def resized(image: Tensor, height: int, width: int, antialias: bool) -> Tensor:
    """Bilinear, in float32. The channels are last."""
    planes = image.permute(2, 0, 1)[None].float()
    return torch.nn.functional.interpolate(
        planes, (height, width), mode="bilinear", antialias=antialias
    )[0].permute(1, 2, 0)
