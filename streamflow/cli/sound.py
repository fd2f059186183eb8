"""Speakers and microphone, through PortAudio where it is installed."""

import asyncio
import queue
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable
from typing import Literal

import numpy as np
import soxr

from ..errors import StreamflowError
from ..media.audio import Audio, Samples

_BLOCK_SAMPLES = 1024
_CALL_BLOCK_SAMPLES = 480


def missing(kind: Literal["input", "output"]) -> str | None:
    """Why there is no such device, or None if there is one."""
    try:
        import sounddevice
    except ImportError:
        return "the sounddevice package is not installed"
    except OSError:
        return "the PortAudio library is not installed"
    try:
        sounddevice.query_devices(kind=kind)
    except (sounddevice.PortAudioError, ValueError):
        return "no device was found"
    return None


class Speakers:
    """Plays from a thread, so that receiving never waits for playback."""

    def __init__(self) -> None:
        self._blocks: queue.SimpleQueue[Samples | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._silenced = False
        self.problem: str | None = None

    def play(self, audio: Audio) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, args=(audio.rate,), daemon=True)
            self._thread.start()
        for start in range(0, len(audio.samples), _BLOCK_SAMPLES):
            self._blocks.put(audio.samples[start : start + _BLOCK_SAMPLES])

    def finish(self, *, at_once: bool = False) -> None:
        if at_once:
            self._silenced = True
        self._blocks.put(None)
        if self._thread:
            self._thread.join()

    def _run(self, rate: int) -> None:
        import sounddevice

        try:
            with sounddevice.OutputStream(samplerate=rate, channels=1, dtype="float32") as stream:
                while (block := self._blocks.get()) is not None and not self._silenced:
                    stream.write(block)
        except sounddevice.PortAudioError as error:
            self.problem = str(error)


class CallSpeakers:
    """Plays a conversation's replies on one unbroken stream, as an echo canceller needs.

    It plays silence between replies. Each block passes through `monitor` on its way to the device.
    """

    def __init__(self, rate: int, monitor: Callable[[Samples], Samples]) -> None:
        self._rate = rate
        self._monitor = monitor
        self._blocks: deque[tuple[str, Samples]] = deque()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._closed = False
        self._reply: str | None = None
        self._samples_played = 0
        self.problem: str | None = None

    @property
    def busy(self) -> bool:
        return bool(self._blocks)

    def start(self) -> None:
        self._thread.start()

    def play(self, reply: str, audio: Audio) -> None:
        for start in range(0, len(audio.samples), _CALL_BLOCK_SAMPLES):
            self._blocks.append((reply, audio.samples[start : start + _CALL_BLOCK_SAMPLES]))

    def silence(self, reply: str) -> float:
        """Drops all that is unplayed. Returns the seconds of this reply that were played."""
        with self._lock:
            self._blocks.clear()
            return self._samples_played / self._rate if reply == self._reply else 0

    def close(self) -> None:
        self._closed = True
        if self._thread.is_alive():
            self._thread.join()

    def _next_block(self) -> Samples:
        with self._lock:
            if not self._blocks:
                return np.zeros(_CALL_BLOCK_SAMPLES, np.float32)
            reply, block = self._blocks.popleft()
            if reply != self._reply:
                self._reply = reply
                self._samples_played = 0
            self._samples_played += len(block)
            return block

    def _run(self) -> None:
        import sounddevice

        try:
            with sounddevice.OutputStream(
                samplerate=self._rate, channels=1, dtype="float32"
            ) as stream:
                while not self._closed:
                    stream.write(self._monitor(self._next_block()))
        except sounddevice.PortAudioError as error:
            self.problem = str(error)


async def microphone(rate: int) -> AsyncGenerator[Audio, None]:
    """Yields blocks of about 20 ms. The device runs at its own rate, since many have no other."""
    import sounddevice

    blocks: asyncio.Queue[Samples] = asyncio.Queue()
    loop = asyncio.get_running_loop()

    def keep(block: Samples, *status: object) -> None:
        loop.call_soon_threadsafe(blocks.put_nowait, block[:, 0].copy())

    try:
        with sounddevice.InputStream(
            channels=1, dtype="float32", blocksize=_BLOCK_SAMPLES, callback=keep
        ) as stream:
            resampler = soxr.ResampleStream(stream.samplerate, rate, 1)
            while True:
                yield Audio(resampler.resample_chunk(await blocks.get()), rate)
    except sounddevice.PortAudioError as error:
        raise StreamflowError(f"Cannot record: {error}. Pass a recording with --in FILE.") from None
