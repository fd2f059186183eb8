"""Decoding an audio file to mono, a piece at a time.

Damage is skipped, and gaps are filled with silence, so the audio keeps the recording's own clock.
"""

import io
import itertools
import math
import re
from collections.abc import Generator, Iterator
from typing import IO

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from ..errors import RequestError

Samples = NDArray[np.float32]

# Playlist and concatenation formats are left out: they would make the decoder open other files and
# URLs.
CONTAINERS = "wav,w64,aiff,au,caf,flac,mp3,aac,ogg,mov,matroska,mpeg,mpegts,amr,asf,avi,gif"

_DECODE_ERRORS = (av.FFmpegError, OSError, ValueError)
_CODEC_PADDING_SECONDS = 0.5
_PACKETS_AT_ONCE = 256
_MAX_READ_ERRORS = 100
_OPPOSED_CORRELATION = 0.5

# These have no timestamps. FFmpeg makes some up, which go wrong when the sample rate changes.
_FORMATS_WITHOUT_TIMESTAMPS = ("mp3", "aac")
_MIN_GAP_SECONDS = 0.1
# A longer jump is a clock that was reset, which broadcast formats allow, or a damaged timestamp.
_MAX_GAP_SECONDS = 3600
_MAX_BROADCAST_GAP_SECONDS = 300

# How WAV, AIFF, FLAC, Ogg, Matroska and MP4 files start. When such files are joined, FFmpeg may
# stop after the first.
_SIGNATURES = [
    re.compile(signature, re.DOTALL)
    for signature in (
        rb"RIFF....WAVE",
        rb"FORM....AIF[FC]",
        rb"fLaC[\x00\x80]\x00\x00\x22",
        rb"OggS\x00\x02",
        rb"\x1aE\xdf\xa3.{1,48}?(?:webm|matroska)",
        rb"\x00\x00\x00.ftyp",
    )
]
_SIGNATURE_BYTES = 64
_MIN_FILE_BYTES = 256  # an Ogg file starts with a signature for each of its tracks
_SEARCH_BYTES = 1 << 18
_MAX_JOINED_FILES = 1000


class AudioDecoder:
    """Decodes one file, and refuses it as soon as it is known to be over `max_seconds`.

    `rate` is the pieces' sample rate. If none was asked for, it is 0 until the first sample is
    decoded, and then that sample's rate.
    """

    def __init__(
        self, file: IO[bytes], name: str, max_seconds: float = math.inf, rate: int | None = None
    ) -> None:
        self._file = file
        self._name = name
        self._max_seconds = max_seconds
        self.rate = rate or 0
        self._seconds = 0.0
        self._damaged = False
        self._format: tuple[str, str, int] | None = None
        self._resampler: av.AudioResampler | None = None
        self._signs: list[int] = []
        """For each channel, -1 while it is inverted in the mix, and otherwise 1."""

    def pieces(self) -> Generator[Samples, None, None]:
        """Yields the audio in pieces that take little work and last about a second at most.

        Some pieces are empty, so that the caller can pause.
        """
        starts = yield from self._find_joined_files()
        for start, end in itertools.pairwise(starts):
            part = _FilePart(self._file, start, end)
            try:
                yield from self._check_length(part)
                yield from self._decode(part)
            except _DECODE_ERRORS:
                self._damaged = True
            yield _silence(0)
        yield from self._flush()

        if self._seconds:
            return
        if self._damaged:
            formats = "wav, mp3, flac, ogg, m4a or webm"
            raise RequestError(f"{self._name} is damaged, or is not an audio file ({formats}).")
        raise RequestError(f"{self._name} has no samples.")

    def _find_joined_files(self) -> Generator[Samples, None, list[int]]:
        """Returns the offset of each file that this one was joined from, and then the end."""
        size = self._file.seek(0, io.SEEK_END)
        self._file.seek(0)
        head = self._file.read(_SIGNATURE_BYTES)
        signature = next((each for each in _SIGNATURES if each.match(head)), None)
        if signature is None:
            return [0, size]

        starts = [0]
        previous = 0
        for offset in range(0, size, _SEARCH_BYTES):
            self._file.seek(offset)
            block = self._file.read(_SEARCH_BYTES + _SIGNATURE_BYTES)
            for match in signature.finditer(block):
                start = offset + match.start()
                if start - previous >= _MIN_FILE_BYTES:
                    starts.append(start)
                previous = start
            if len(starts) > _MAX_JOINED_FILES:
                raise RequestError(
                    f"{self._name} is joined from more than the limit of {_MAX_JOINED_FILES} files."
                )
            yield _silence(0)
        return [*starts, size]

    def _open(self, part: "_FilePart") -> InputContainer:
        options = {"format_whitelist": CONTAINERS}
        part.seek(0)
        if part.read(4) == b"RIFF":
            # By default FFmpeg spends 10 ms on whether a WAV file's samples are some other codec in
            # disguise.
            options["max_probe_packets"] = "1"
        part.seek(0)
        container = av.open(part, "r", options=options, metadata_errors="ignore")
        if not container.streams.audio:
            container.close()
            raise RequestError(f"{self._name} has no audio track.")
        return container

    def _check_length(self, part: "_FilePart") -> Iterator[Samples]:
        """Refuses a long file without decoding it.

        A header's duration may be a guess, so the packets decide.
        """
        with self._open(part) as container:
            seconds = self._seconds
            header_seconds = (container.duration or 0) / av.time_base
            if seconds + header_seconds <= self._max_seconds:
                return
            for count, packet in enumerate(self._packets(container)):
                if packet is not None and packet.duration:
                    seconds += float(packet.duration * packet.time_base)
                self._require_within_limit(seconds - _CODEC_PADDING_SECONDS)
                if count % _PACKETS_AT_ONCE == 0:
                    yield _silence(0)

    def _decode(self, part: "_FilePart") -> Iterator[Samples]:
        with self._open(part) as container:
            stream = container.streams.audio[0]
            clock = _Clock(container)
            for count, packet in enumerate(self._packets(container)):
                try:
                    frames = stream.decode(packet)
                except _DECODE_ERRORS:
                    self._damaged = True
                    frames = []
                for frame in frames:
                    self.rate = self.rate or frame.sample_rate
                    yield from self._fill_gap(clock.gap_before(frame))
                    yield from self._convert(frame)
                if count % _PACKETS_AT_ONCE == 0:
                    yield _silence(0)

    def _packets(self, container: InputContainer) -> Iterator["av.Packet[av.AudioStream] | None"]:
        """Yields packets, reading on past damage. The last is None or empty, to drain a decoder."""
        for _ in range(_MAX_READ_ERRORS):
            try:
                yield from container.demux(audio=0)
                return
            except IndexError:
                # PyAV raises this at the end of a file in which a new track appeared midway.
                return
            except _DECODE_ERRORS:
                self._damaged = True
        yield None

    def _fill_gap(self, seconds: float) -> Iterator[Samples]:
        if not seconds:
            return
        self._advance(seconds)
        yield from self._flush()
        for remaining in range(round(seconds * self.rate), 0, -self.rate):
            yield _silence(min(remaining, self.rate))

    def _convert(self, frame: av.AudioFrame) -> Iterator[Samples]:
        self._advance(frame.samples / frame.sample_rate)
        frame_format = (frame.format.name, frame.layout.name, frame.sample_rate)
        if self._resampler is None or frame_format != self._format:
            yield from self._flush()
            self._resampler = av.AudioResampler(format="flt", rate=self.rate, frame_size=self.rate)
            self._format = frame_format
            self._signs = [1] * frame.layout.nb_channels
        frame.pts = None
        yield from map(self._mix_down, self._resampler.resample(frame))

    def _flush(self) -> Iterator[Samples]:
        resampler = self._resampler
        self._resampler = None
        if resampler is not None:
            yield from map(self._mix_down, resampler.resample(None))

    def _mix_down(self, frame: av.AudioFrame) -> Samples:
        """Returns the mean of the channels.

        A channel that would cancel the others is inverted, until it is in phase again.
        """
        channels = frame.to_ndarray().reshape(frame.samples, -1).T
        if not np.isfinite(channels).all():
            raise RequestError(f"{self._name} has samples that are not finite.")
        mix: Samples = channels[0].copy()
        for index in range(1, len(channels)):
            correlation = _correlation(mix, channels[index])
            if abs(correlation) > _OPPOSED_CORRELATION:
                self._signs[index] = 1 if correlation > 0 else -1
            mix += self._signs[index] * channels[index]
        mix /= len(channels)
        return mix

    def _advance(self, seconds: float) -> None:
        self._seconds += seconds
        self._require_within_limit(round(self._seconds, 6))

    def _require_within_limit(self, seconds: float) -> None:
        if seconds > self._max_seconds:
            raise RequestError(
                f"{self._name} is longer than the limit of {self._max_seconds:g} seconds."
            )


class _Clock:
    """Follows a file's timestamps, to find where it has no sound.

    That may be a late start, a muted stretch or lost packets.
    """

    def __init__(self, container: InputContainer) -> None:
        self._has_timestamps = container.format.name not in _FORMATS_WITHOUT_TIMESTAMPS
        is_broadcast = container.format.name in ("mpeg", "mpegts")
        self._max_gap = _MAX_BROADCAST_GAP_SECONDS if is_broadcast else _MAX_GAP_SECONDS
        time_base = container.streams.audio[0].time_base
        assert time_base is not None
        self._time_base = float(time_base)
        self._expected: float = (container.start_time or 0) / av.time_base

    def gap_before(self, frame: av.AudioFrame) -> float:
        """Returns the seconds missing before the frame. Call it once for each frame, in order."""
        jump = 0.0
        if self._has_timestamps and frame.pts is not None:
            jump = frame.pts * self._time_base - self._expected
        if abs(jump) < _MIN_GAP_SECONDS:  # jitter, unless it adds up
            jump = 0.0
        self._expected += jump + frame.samples / frame.sample_rate
        return jump if 0 < jump <= self._max_gap else 0.0


class _FilePart:
    """A range of a file's bytes, as a file."""

    def __init__(self, file: IO[bytes], start: int, end: int) -> None:
        self._file = file
        self._start = start
        self._size = end - start
        self._position = 0

    def read(self, size: int) -> bytes:
        size = min(size, self._size - self._position)
        if size <= 0:
            return b""
        self._file.seek(self._start + self._position)
        self._position += size
        return self._file.read(size)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        self._position = max(origin + offset, 0)
        return self._position

    def tell(self) -> int:
        return self._position


def _silence(samples: int) -> Samples:
    return np.zeros(samples, np.float32)


def _correlation(first: Samples, second: Samples) -> float:
    """Returns the correlation coefficient, or 0 if either channel is constant."""
    one = first - first.mean(dtype=np.float64)
    other = second - second.mean(dtype=np.float64)
    scale = math.sqrt(np.square(one).sum() * np.square(other).sum())
    return float((one * other).sum() / scale) if scale else 0.0
