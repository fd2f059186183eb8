"""The audio that a caller has sent and not yet committed."""

import asyncio
from collections.abc import Iterator

from ....encoding import from_base64
from ....errors import RequestError
from ....media.audio import Audio
from ....media.audio_encoder import rate_of, to_pcm16
from ....media.vad import SpeechMeter
from ...sliced_json import give_way

MAX_APPEND_BYTES = 15 << 20
_MAX_SECONDS = 600
_MAX_BASE64_ON_LOOP = 1 << 18
_MAX_PCM_BYTES_ON_LOOP = 2 << 20


async def decode_audio(encoded: str, param: str) -> bytes:
    if len(encoded) * 3 // 4 > MAX_APPEND_BYTES:
        raise RequestError(
            f"The audio is over the limit of {MAX_APPEND_BYTES >> 20} MiB for one event.", param
        )
    try:
        if len(encoded) <= _MAX_BASE64_ON_LOOP:
            return from_base64(encoded)
        return await asyncio.to_thread(from_base64, encoded)
    except ValueError:
        raise RequestError("The audio is not valid base64.", param, "invalid_value") from None


class InputBuffer:
    """Owns the uncommitted audio, as 16-bit PCM, and runs the VAD over it as it comes.

    Times are in milliseconds since the connection's first audio, and None is the end.
    """

    def __init__(self, audio_format: str, start: int = 0) -> None:
        self.format = audio_format
        self._rate = rate_of(audio_format)
        self._bytes_per_sample = 2 if audio_format == "pcm" else 1  # as the client sends it
        self._first_sample = start * self._rate // 1000
        self._pcm = bytearray()
        self._odd_byte = b""
        self._meter = SpeechMeter(self._rate)

    @property
    def start(self) -> int:
        return self._first_sample * 1000 // self._rate

    @property
    def end(self) -> int:
        return (self._first_sample + len(self._pcm) // 2) * 1000 // self._rate

    @property
    def is_empty(self) -> bool:
        return not self._pcm

    def require_room(self, data: bytes) -> None:
        samples = len(self._pcm) // 2 + len(data) // self._bytes_per_sample
        if samples > _MAX_SECONDS * self._rate:
            raise RequestError(
                f"The buffer would be over the limit of {_MAX_SECONDS} seconds. Commit it.", "audio"
            )

    def extend(self, data: bytes) -> Iterator[list[float]]:
        """Adds a second at a time, and yields the probability of speech in each new VAD frame."""
        second = self._rate * self._bytes_per_sample
        for start in range(0, len(data), second):
            pcm = self._odd_byte + to_pcm16(self.format, data[start : start + second])
            whole = len(pcm) // 2 * 2
            self._odd_byte = pcm[whole:]
            self._pcm += pcm[:whole]
            yield self._meter.measure(Audio.from_pcm16(pcm[:whole], self._rate))

    async def between(self, start: int, end: int | None) -> Audio:
        pcm = bytearray()
        last = self._offset(end)
        for first in range(self._offset(start), last, _MAX_PCM_BYTES_ON_LOOP):
            if pcm:
                await give_way()
            pcm += self._pcm[first : min(first + _MAX_PCM_BYTES_ON_LOOP, last)]
        if len(pcm) <= _MAX_PCM_BYTES_ON_LOOP:
            return Audio.from_pcm16(pcm, self._rate)
        return await asyncio.to_thread(Audio.from_pcm16, pcm, self._rate)

    def drop_until(self, time: int | None) -> None:
        offset = self._offset(time)
        del self._pcm[:offset]
        self._first_sample += offset // 2

    def _offset(self, time: int | None) -> int:
        if time is None:
            return len(self._pcm)
        wanted = 2 * (time * self._rate // 1000 - self._first_sample)
        return min(max(wanted, 0), len(self._pcm))
