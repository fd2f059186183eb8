"""Mono audio, and the files it comes from and goes to."""

import io
import math
import os
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soxr

from ..errors import RequestError
from . import silero
from .audio_decoder import AudioDecoder, Samples

_UNKNOWN_SIZE = 0xFFFFFFFF
_RATES = range(4000, 384001)


@dataclass(frozen=True, eq=False)
class Audio:
    """Mono float32 samples between -1 and 1."""

    samples: Samples
    rate: int

    def __post_init__(self) -> None:
        samples = np.asarray(self.samples)
        if samples.ndim != 1 or samples.dtype.kind != "f":
            raise RequestError(
                f"Audio takes one channel of floats, not {samples.dtype} of shape {samples.shape}."
            )
        if not isinstance(self.rate, int | np.integer) or self.rate not in _RATES:
            raise RequestError(
                f"A sample rate must be from {_RATES[0]} to {_RATES[-1]} Hz, not {self.rate!r}."
            )
        object.__setattr__(self, "samples", samples.astype(np.float32, copy=False))
        object.__setattr__(self, "rate", int(self.rate))

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    @classmethod
    def read(
        cls,
        source: bytes | str | os.PathLike[str],
        *,
        max_seconds: float = math.inf,
        rate: int | None = None,
    ) -> "Audio":
        """Decodes a file, or a file's bytes, in any common format, at `rate` or its own.

        Channels are mixed down.
        """
        name = "The audio" if isinstance(source, bytes) else os.fspath(source)
        try:
            data = source if isinstance(source, bytes) else Path(source).read_bytes()
        except OSError as error:
            raise RequestError(f"Cannot read {name}: {error.strerror}.") from None
        decoder = AudioDecoder(io.BytesIO(data), name, max_seconds, rate)
        samples = np.concatenate(list(decoder.pieces()))
        return cls(samples, decoder.rate)

    @classmethod
    def from_pcm16(cls, data: bytes | bytearray, rate: int) -> "Audio":
        if len(data) % 2:
            raise RequestError(f"16-bit PCM has an even number of bytes, not {len(data)}.")
        return cls(np.frombuffer(data, "<i2") / np.float32(32768), rate)

    @classmethod
    def join(cls, pieces: Iterable["Audio"]) -> "Audio":
        pieces = list(pieces)
        if len({piece.rate for piece in pieces}) != 1:
            raise ValueError("Joining needs one or more pieces of audio, all at one rate.")
        return cls(np.concatenate([piece.samples for piece in pieces]), pieces[0].rate)

    def speech_probabilities(self) -> list[float]:
        """Returns the probability of speech, however faint, in each whole frame of 32 ms."""
        samples = self.samples
        if self.rate != silero.RATE:
            samples = soxr.resample(samples, self.rate, silero.RATE)
        return silero.Silero(amplify=True).measure(samples)

    def to_pcm16(self) -> bytes:
        return np.rint(self.samples * 32768).clip(-32768, 32767).astype("<i2").tobytes()

    def to_wav(self) -> bytes:
        return wav_header(self.rate, 2 * len(self.samples)) + self.to_pcm16()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a 16-bit WAV file."""
        Path(path).write_bytes(self.to_wav())


def wav_header(rate: int, data_bytes: int | None = None) -> bytes:
    """Returns the header of a mono 16-bit WAV file.

    With no size, it has the one that players take to mean "until the stream ends".
    """
    if data_bytes is None:
        data_bytes = _UNKNOWN_SIZE
        riff_bytes = _UNKNOWN_SIZE
    else:
        riff_bytes = data_bytes + 36

    riff_chunk = struct.pack("<4sI4s", b"RIFF", riff_bytes, b"WAVE")
    # After the chunk's size: PCM, channels, rate, bytes a second, bytes a sample, bits a sample.
    format_chunk = struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, 1, rate, 2 * rate, 2, 16)
    data_header = struct.pack("<4sI", b"data", data_bytes)
    return riff_chunk + format_chunk + data_header
