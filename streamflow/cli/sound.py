"""Speakers and microphone, through PortAudio where it is installed."""

import queue
import threading
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from rich.console import Console

from ..audio import Audio, Samples
from ..errors import StreamflowError

_BLOCK_SAMPLES = 1024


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
        self._silenced = at_once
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


def recordings(console: Console) -> Iterator[Audio]:
    """One for each two presses of Enter, until standard input ends."""
    try:
        while True:
            console.input("Press Enter and speak. ")
            if len((recording := _record(console)).samples):
                yield recording
    except EOFError:
        return


def _record(console: Console) -> Audio:
    import sounddevice

    blocks = [np.zeros(0, np.float32)]

    def keep(block: Any, *status: Any) -> None:
        blocks.append(block[:, 0].copy())

    try:
        with sounddevice.InputStream(channels=1, dtype="float32", callback=keep) as stream:
            console.input("Listening. Press Enter when you are done. ")
            return Audio(np.concatenate(blocks), int(stream.samplerate))
    except sounddevice.PortAudioError as error:
        raise StreamflowError(f"Cannot record: {error}. Pass a recording with --in FILE.") from None
