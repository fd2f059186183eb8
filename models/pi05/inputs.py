"""Checks the inputs that a client gives as the model's own tensors, not as an observation."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from streamflow import RequestError

from ..common.arrays import numbers

_MAX_CAMERAS = 8
_MAX_TOKENS = 1024


def read_pixels(value: object, facts: Mapping[str, Any]) -> list[Tensor]:
    cameras = numbers(value, "The input").float()
    size = facts["image_size"]
    if cameras.shape[1:] != (3, size, size) or not 0 < len(cameras) <= _MAX_CAMERAS:
        raise RequestError(
            f"Give [1 to {_MAX_CAMERAS} cameras, 3, {size}, {size}] numbers, "
            f"not {list(cameras.shape)}."
        )
    return [cameras]


def read_tokens(value: object, facts: Mapping[str, Any]) -> list[list[int]]:
    tokens = numbers(value, "A token")
    is_list = tokens.ndim == 1 and 0 < len(tokens) <= _MAX_TOKENS
    if not (is_list and (tokens == tokens.round().clamp(0, 2**31)).all()):
        raise RequestError(f"Give a list of 1 to {_MAX_TOKENS} token ids.")
    return [tokens.long().tolist()]


def read_noise(value: object, facts: Mapping[str, Any]) -> list[Tensor]:
    noise = numbers(value, "The noise")
    if list(noise.shape) != facts["noise_shape"]:
        raise RequestError(f"The noise must have the shape {facts['noise_shape']}.")
    return [noise.float()]
