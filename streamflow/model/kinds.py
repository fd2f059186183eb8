"""Kinds of inputs and outputs: how a client's values become items on an edge, and back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import soxr
import torch

from ..errors import RequestError, StreamflowError
from ..media.audio import Audio
from .validation import require_portable

OPENAI_VOICES = (
    *("alloy", "ash", "ballad", "cedar", "coral", "echo", "fable"),
    *("marin", "nova", "onyx", "sage", "shimmer", "verse"),
)
"""Clients send these by default, so a model that speaks should accept them as aliases."""

_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


class Intake:
    """Checks and converts one request's input, piece by piece.

    What it lets through is held until the request ends.
    """

    def accept(self, value: Any) -> list[Any]:
        require_portable(value)
        return [value]

    def finish(self) -> list[Any]:
        return []


class Kind:
    """Plain data, bytes and arrays, passed as they are."""

    def intake(self, name: str, facts: Mapping[str, Any]) -> Intake:
        return Intake()

    def present(self, item: Any) -> Any:
        """Tensors become arrays, wherever they are in the item.

        Floats that NumPy lacks become float32.
        """
        return _with_arrays(item)


def _with_arrays(item: Any) -> Any:
    if type(item) in (str, int):
        return item
    if type(item) is dict:
        return {key: _with_arrays(value) for key, value in item.items()}
    if type(item) in (list, tuple):
        return type(item)(map(_with_arrays, item))
    if not isinstance(item, torch.Tensor):
        return item
    if item.is_floating_point() and item.dtype not in _NUMPY_FLOATS:
        item = item.float()
    array = item.numpy(force=True)
    if item.is_floating_point() and np.isnan(array).any():
        raise StreamflowError("The model's output has NaN in it.")
    return array


@dataclass(frozen=True)
class TextKind(Kind):
    """Strings that join up to one text, which must not be blank."""

    max_characters: int = 100_000

    def intake(self, name: str, facts: Mapping[str, Any]) -> Intake:
        return _TextIntake(name, self.max_characters)


@dataclass(frozen=True)
class AudioKind(Kind):
    """Mono audio, which on edges is float32 tensors of samples at `rate`.

    Clients get `Audio`. They send that, or a file's bytes.
    """

    rate: int
    max_seconds: float = 600

    def intake(self, name: str, facts: Mapping[str, Any]) -> Intake:
        return _AudioIntake(name, self)

    def present(self, item: Any) -> Audio:
        return Audio(super().present(item), self.rate)

    def read(self, value: Audio | bytes) -> torch.Tensor:
        """The samples of a whole recording."""
        intake = _AudioIntake("audio", self)
        return torch.cat([*intake.accept(value), *intake.finish()])


@dataclass(frozen=True)
class ParsedKind(Kind):
    """An input that a function of the model's checks and converts.

    `parse(value, facts)` gets each piece of the input and returns its items. It runs on a thread
    of the front process.
    """

    parse: Callable[[Any, Mapping[str, Any]], list[Any]]
    most_items: int = 1

    def intake(self, name: str, facts: Mapping[str, Any]) -> Intake:
        return _ParsedIntake(name, self, facts)


class _ParsedIntake(Intake):
    def __init__(self, name: str, kind: ParsedKind, facts: Mapping[str, Any]) -> None:
        self._name = name
        self._kind = kind
        self._facts = facts
        self._count = 0

    def accept(self, value: Any) -> list[Any]:
        require_portable(value)
        items = self._kind.parse(value, self._facts)
        self._count += len(items)
        if self._count > self._kind.most_items:
            raise RequestError(
                f"Input {self._name!r} has more than the limit of {self._kind.most_items} items."
            )
        return items


class _TextIntake(Intake):
    def __init__(self, name: str, limit: int) -> None:
        self._name = name
        self._limit = limit
        self._length = 0
        self._blank = True

    def accept(self, value: Any) -> list[Any]:
        if not isinstance(value, str):
            raise RequestError(
                f"Input {self._name!r} must be a string, not {type(value).__name__}."
            )
        require_portable(value)
        self._length += len(value)
        if self._length > self._limit:
            raise RequestError(
                f"Input {self._name!r} is longer than the limit of {self._limit} characters."
            )
        self._blank = self._blank and not value.strip()
        return [value] if value else []

    def finish(self) -> list[Any]:
        if self._blank:
            raise RequestError("The text is blank.")
        return []


class _AudioIntake(Intake):
    def __init__(self, name: str, kind: AudioKind) -> None:
        self._name = name
        self._kind = kind
        self._seconds = 0.0
        self._rate = kind.rate
        self._resampler: soxr.ResampleStream | None = None

    def accept(self, value: Any) -> list[Any]:
        audio = self._checked(value)
        pieces = []
        if audio.rate != self._rate:
            pieces = self._flush()
            self._rate = audio.rate
            if audio.rate != self._kind.rate:
                self._resampler = soxr.ResampleStream(audio.rate, self._kind.rate, 1)

        samples = audio.samples.clip(-1, 1)
        if self._resampler:
            samples = self._resampler.resample_chunk(samples)
        pieces.append(torch.from_numpy(samples))
        return pieces

    def finish(self) -> list[Any]:
        if not self._seconds:
            raise RequestError("The audio is empty.")
        return self._flush()

    def _checked(self, value: object) -> Audio:
        max_seconds = self._kind.max_seconds
        if isinstance(value, bytes):
            value = Audio.read(value, max_seconds=max_seconds)
        if not isinstance(value, Audio):
            raise RequestError(
                f"Input {self._name!r} must be Audio or an audio file's bytes, "
                f"not {type(value).__name__}."
            )
        if not np.isfinite(value.samples).all():
            raise RequestError("The audio has samples that are not finite.")
        self._seconds += value.seconds
        if self._seconds > max_seconds:
            raise RequestError(f"The audio is longer than the limit of {max_seconds:g} seconds.")
        return value

    def _flush(self) -> list[torch.Tensor]:
        """Ends the resampler, and returns the samples that it still held."""
        resampler = self._resampler
        self._resampler = None
        if not resampler:
            return []
        tail = resampler.resample_chunk(np.zeros(0, np.float32), last=True)
        return [torch.from_numpy(tail)]
