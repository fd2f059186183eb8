"""Mono audio, and the files it comes from and goes to."""

import contextlib
import io
import itertools
import math
import os
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from .errors import RequestError

Samples = NDArray[np.float32]

# Playlist and concatenation formats are left out: they would make the decoder open other files and URLs.
CONTAINERS = "wav,w64,aiff,au,caf,flac,mp3,aac,ogg,mov,matroska,mpeg,mpegts,amr,asf,avi,gif"
_UNKNOWN_SIZE = 0xFFFFFFFF
_CODEC_PADDING_SECONDS = 0.5
_RATES = range(4000, 384001)


@dataclass(frozen=True, eq=False)
class Audio:
    """Mono float32 samples between -1 and 1."""

    samples: Samples
    rate: int

    def __post_init__(self) -> None:
        samples = np.asarray(self.samples)
        if samples.ndim != 1 or samples.dtype.kind != "f":
            raise RequestError(f"Audio takes one channel of floats, not {samples.dtype} of shape {samples.shape}.")
        if not isinstance(self.rate, int | np.integer) or self.rate not in _RATES:
            raise RequestError(f"A sample rate must be from {_RATES[0]} to {_RATES[-1]} Hz, not {self.rate!r}.")
        object.__setattr__(self, "samples", samples.astype(np.float32, copy=False))
        object.__setattr__(self, "rate", int(self.rate))

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    @classmethod
    def read(
        cls, source: bytes | str | os.PathLike[str], *, max_seconds: float = math.inf, rate: int | None = None
    ) -> "Audio":
        """Decode a file, or a file's bytes, in any common format, at `rate` or its own. Channels are mixed down."""
        name = "The audio" if isinstance(source, bytes) else os.fspath(source)
        try:
            data = source if isinstance(source, bytes) else Path(source).read_bytes()
        except OSError as error:
            raise RequestError(f"Cannot read {name}: {error.strerror}.") from None
        try:
            return cls._decode(data, name, max_seconds, rate)
        except (av.FFmpegError, OSError, ValueError):
            formats = "wav, mp3, flac, ogg, m4a or webm"
            raise RequestError(f"{name} is damaged, or is not an audio file ({formats}).") from None

    @classmethod
    def from_pcm16(cls, data: bytes, rate: int) -> "Audio":
        if len(data) % 2:
            raise RequestError(f"16-bit PCM has an even number of bytes, not {len(data)}.")
        return cls(np.frombuffer(data, "<i2") / np.float32(32768), rate)

    @classmethod
    def join(cls, pieces: Iterable["Audio"]) -> "Audio":
        pieces = list(pieces)
        if len({piece.rate for piece in pieces}) != 1:
            raise ValueError("Joining needs one or more pieces of audio, all at one rate.")
        return cls(np.concatenate([piece.samples for piece in pieces]), pieces[0].rate)

    def to_pcm16(self) -> bytes:
        return np.rint(self.samples * 32768).clip(-32768, 32767).astype("<i2").tobytes()

    def to_wav(self) -> bytes:
        return wav_header(self.rate, 2 * len(self.samples)) + self.to_pcm16()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a 16-bit WAV file."""
        Path(path).write_bytes(self.to_wav())

    @classmethod
    def _decode(cls, data: bytes, name: str, max_seconds: float, wanted_rate: int | None) -> "Audio":
        too_long = RequestError(f"{name} is longer than the limit of {max_seconds:g} seconds.")
        with _opened(data, name) as container:
            # A header's duration may be a guess, so the packets have the last word. Neither needs decoding.
            if (container.duration or 0) / av.time_base > max_seconds:
                lengths = (float((packet.duration or 0) * packet.time_base) for packet in container.demux(audio=0))
                if any(total > max_seconds + _CODEC_PADDING_SECONDS for total in itertools.accumulate(lengths)):
                    raise too_long
        with _opened(data, name) as container:
            to_float = av.AudioResampler(format="flt", rate=wanted_rate)
            pieces, count, rate = [], 0, 0
            for encoded in itertools.chain(container.decode(audio=0), [None]):
                for frame in to_float.resample(encoded):
                    pieces.append(frame.to_ndarray().reshape(frame.samples, -1).mean(1))
                    count, rate = count + frame.samples, frame.sample_rate
                if count > max_seconds * max(rate, 1):
                    raise too_long
        if not count:
            raise RequestError(f"{name} has no samples.")
        return cls(np.concatenate(pieces), rate)


@contextlib.contextmanager
def _opened(data: bytes, name: str) -> Iterator[Any]:
    # By default FFmpeg spends 10 ms on whether a WAV file's samples are some other codec in disguise.
    options = {"format_whitelist": CONTAINERS} | ({"max_probe_packets": "1"} if data.startswith(b"RIFF") else {})
    with av.open(io.BytesIO(data), "r", options=options) as container:
        if not container.streams.audio:
            raise RequestError(f"{name} has no audio track.")
        yield container


def wav_header(rate: int, data_bytes: int | None = None) -> bytes:
    """For mono 16-bit PCM. With no size it has the one that players take to mean "until the stream ends"."""
    riff, data = (_UNKNOWN_SIZE, _UNKNOWN_SIZE) if data_bytes is None else (data_bytes + 36, data_bytes)
    return struct.pack("<4sI8sIHHIIHH4sI", b"RIFF", riff, b"WAVEfmt ", 16, 1, 1, rate, 2 * rate, 2, 16, b"data", data)
