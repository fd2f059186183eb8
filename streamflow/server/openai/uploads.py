"""Reading an uploaded recording's passages of speech, only as fast as they are wanted."""

import asyncio
import functools
import itertools
from collections import deque
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from ...errors import RequestError
from ...media.audio import Audio
from ...media.audio_decoder import AudioDecoder, Samples
from ...media.silero import FRAME_MS, RATE, Silero
from ...media.vad import Division, Passage, PassageFinder
from ..served import ServedModel

MAX_SECONDS = 3600
PASSAGES_AT_ONCE = 4

_FILES_DECODED_AT_ONCE = 2  # the threads are shared with work that a listener is waiting for
_PIECES_PER_STEP = 4
_SAMPLES_PER_MS = RATE // 1000


@dataclass(frozen=True)
class Speech:
    """A passage of a recording. Times are in milliseconds."""

    start: int
    end: int
    probabilities: list[float]
    """Of speech, in each frame."""


class UploadTurns:
    """What all of a server's uploads share, so that together they leave room for other callers."""

    def __init__(self, served: ServedModel) -> None:
        self._served = served
        self.decoding = asyncio.Semaphore(_FILES_DECODED_AT_ONCE)

    @functools.cached_property
    def transcribing(self) -> asyncio.Semaphore:
        """For the passages after each upload's first.

        It is made once the model has loaded and given its facts.
        """
        return asyncio.Semaphore(self._served.facts.get("passages_at_once", PASSAGES_AT_ONCE))


class Upload:
    """It decodes in short steps on a thread, taking `turns` with other uploads, and holds about one
    passage.
    """

    def __init__(self, file: IO[bytes], division: Division, turns: asyncio.Semaphore) -> None:
        self._file = file
        self._turns = turns
        self._pieces = AudioDecoder(file, "The audio", MAX_SECONDS, RATE).pieces()
        self._silero = Silero(amplify=True)
        self._finder = PassageFinder(division)
        self._found: deque[tuple[Speech, Audio]] = deque()
        self._ended = False
        self._step: asyncio.Future[None] | None = None
        # These two start at the same frame.
        self._first_frame = 0
        self._samples: Samples = np.zeros(0, np.float32)
        self._probabilities: list[float] = []

    @property
    def seconds(self) -> float:
        """Decoded so far."""
        return (self._first_frame * FRAME_MS * _SAMPLES_PER_MS + len(self._samples)) / RATE

    async def next_passage(self) -> tuple[Speech, Audio] | None:
        while not self._found and not self._ended:
            async with self._turns:
                self._step = asyncio.ensure_future(asyncio.to_thread(self._decode_more))
                try:
                    await asyncio.shield(self._step)
                except RequestError as error:
                    raise RequestError(str(error), "file") from None
        return self._found.popleft() if self._found else None

    def close(self, _: Any = None) -> None:
        if self._step is not None and not self._step.done():
            self._step.add_done_callback(self.close)  # its thread is still reading the file
            return
        if self._step is not None and not self._step.cancelled():
            self._step.exception()  # or asyncio would log one that nobody waited for
        self._pieces.close()
        self._file.close()

    def _decode_more(self) -> None:
        pieces = list(itertools.islice(self._pieces, _PIECES_PER_STEP))
        self._samples = np.concatenate([self._samples, *pieces])
        passages = []
        if pieces:
            probabilities = self._silero.measure(np.concatenate(pieces))
            self._probabilities += probabilities
            passages += self._finder.extend(probabilities)
        if len(pieces) < _PIECES_PER_STEP:
            self._ended = True
            passages += self._finder.finish()
        self._found.extend(map(self._cut_out, passages))

        unneeded = max(self._finder.earliest_start // FRAME_MS - self._first_frame, 0)
        unneeded = min(unneeded, len(self._probabilities))
        self._first_frame += unneeded
        self._samples = self._samples[unneeded * FRAME_MS * _SAMPLES_PER_MS :]
        del self._probabilities[:unneeded]

    def _cut_out(self, passage: Passage) -> tuple[Speech, Audio]:
        origin = self._first_frame * FRAME_MS
        start = passage.start - origin
        end = min(passage.end - origin, len(self._samples) // _SAMPLES_PER_MS)
        samples = self._samples[start * _SAMPLES_PER_MS : end * _SAMPLES_PER_MS]
        probabilities = self._probabilities[start // FRAME_MS : end // FRAME_MS]
        return Speech(origin + start, origin + end, probabilities), Audio(samples, RATE)
