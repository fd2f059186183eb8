"""Numbers and pictures that a client sends as arrays."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from streamflow import RequestError
from streamflow.model import read_image


def numbers(value: object, name: str) -> Tensor:
    """Reads an array, a list or a number as a float64 tensor."""
    try:
        array = np.array(value)
    except ValueError:
        raise RequestError(f"{name} has rows of unequal lengths.") from None
    if array.dtype.kind not in "iuf":
        raise RequestError(f"{name} must be numbers, not {value!r:.60}.")
    array = array.astype(np.float64)
    if not (np.abs(array) < np.finfo(np.float32).max).all():
        raise RequestError(f"{name} has a value that is not finite.")
    return torch.from_numpy(array)


def pixels(value: object, name: str) -> Tensor:
    """Reads an image as [height, width, 3], from 0 to 255.

    `value` is a file, an array of bytes, or an array of floats from 0 to 1.
    """
    array = np.array(read_image(value)) if isinstance(value, bytes) else value
    rule = f"{name} must be an image's file, or an RGB array with its channels first or last."
    if not isinstance(array, np.ndarray):
        raise RequestError(f"{rule} It is {value!r:.60}.")
    if not (array.ndim == 3 and array.size and 3 in array.shape[::2]):
        raise RequestError(f"{rule} It has the shape {array.shape}.")

    if array.shape[2] != 3:
        array = array.transpose(1, 2, 0)
    if array.dtype == np.uint8:
        return torch.from_numpy(array.copy())
    if not (array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1):
        raise RequestError(f"{name} must hold bytes, or finite floats from 0 to 1.")
    return torch.from_numpy(array.astype(np.float32) * 255)


def resized(image: Tensor, height: int, width: int, antialias: bool) -> Tensor:
    """Resizes a [height, width, channels] image bilinearly, in float32."""
    planes = image.permute(2, 0, 1)[None].float()
    planes = F.interpolate(planes, (height, width), mode="bilinear", antialias=antialias)
    return planes[0].permute(1, 2, 0)
