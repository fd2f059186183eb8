"""Finding turns and passages of speech in a stream of audio."""

from collections.abc import Iterable
from typing import NamedTuple

from .audio import Audio
from .audio_filters import FilterChain
from .silero import FRAME_MS, RATE, Silero
from .silero import load_model as load_model

MIN_SPEECH_MS = 128
"""Anything briefer is a click or a knock."""

_HYSTERESIS = 0.15
_PAUSE_FRAMES = 8
_FIRST_CUT_FROM_MS = 4000
_FIRST_CUT_BY_MS = 12_000


class SpeechMeter:
    """The probability of speech in each frame of a microphone's stream, however that is split."""

    def __init__(self, rate: int) -> None:
        self._resampler = FilterChain(rate, RATE)
        self._silero = Silero(amplify=False)  # voices in the background should not take a turn

    def measure(self, audio: Audio) -> list[float]:
        return self._silero.measure(self._resampler.process(audio).samples)


class Utterance:
    """Follows a stream, frame by frame, from the first speech since `forget`.

    Times are in milliseconds.
    """

    def __init__(self, now: int = 0) -> None:
        self.now = now
        self.forget()

    def forget(self) -> None:
        self.start = 0
        self.end = 0
        self.speech = 0
        self._in_speech = False

    def advance(self, probability: float, threshold: float) -> None:
        self._in_speech = probability >= (
            max(threshold - _HYSTERESIS, threshold / 2) if self._in_speech else threshold
        )
        self.now += FRAME_MS
        if self._in_speech:
            self.start = self.start if self.speech else self.now - FRAME_MS
            self.end = self.now
            self.speech = self.speech + FRAME_MS

    @property
    def silence(self) -> int:
        return self.now - self.end


class Passage(NamedTuple):
    """In milliseconds."""

    start: int
    end: int


class Division(NamedTuple):
    """How to divide a recording. Times are in milliseconds."""

    threshold: float
    padding: int
    silence: int
    """A pause this long ends a passage."""
    longest: int


class PassageFinder:
    """Gives each passage as soon as its end is known.

    They hold all the speech, with padding, and do not overlap.
    """

    def __init__(self, division: Division) -> None:
        self._division = division
        self._silence = min(max(division.silence, 1), division.longest)
        self._utterance = Utterance()
        self._probabilities: list[float] = []
        """Since the utterance's start."""
        self._last_end = 0

    @property
    def earliest_start(self) -> int:
        """No passage that is still to come starts before it."""
        start = self._utterance.start if self._utterance.speech else self._utterance.now
        return max(start - self._division.padding, self._last_end)

    def extend(self, probabilities: Iterable[float]) -> list[Passage]:
        utterance = self._utterance
        longest = self._division.longest
        passages = []
        for probability in probabilities:
            utterance.advance(probability, self._division.threshold)
            if not utterance.speech:
                continue
            self._probabilities.append(probability)
            if utterance.silence >= self._silence:
                # The rest of the pause is for the next passage's padding.
                passages += self._end_utterance(min(self._division.padding, utterance.silence // 2))
            # So that what is left is not too short.
            elif utterance.end - utterance.start > longest + longest // 6:
                passages.append(self._cut())
        return passages

    def finish(self) -> list[Passage]:
        return self._end_utterance(self._division.padding)

    def _end_utterance(self, padding: int) -> list[Passage]:
        utterance = self._utterance
        passages = []
        if utterance.speech >= MIN_SPEECH_MS:
            while utterance.end - utterance.start > self._division.longest:
                passages.append(self._cut())
            passages.append(self._passage_until(utterance.end + padding))
        utterance.forget()
        self._probabilities.clear()
        return passages

    def _cut(self) -> Passage:
        """The start of an utterance that is too long, up to where a quarter of a second is least
        like speech.
        """
        utterance = self._utterance
        longest = self._division.longest
        earliest = longest // 3
        latest = min(longest, utterance.end - utterance.start - longest // 6)
        if not self._last_end:  # a short first passage brings the first text sooner
            earliest = min(earliest, _FIRST_CUT_FROM_MS)
            latest = min(latest, _FIRST_CUT_BY_MS)
        frame = min(range(earliest // FRAME_MS, latest // FRAME_MS), key=self._speech_around)
        passage = self._passage_until(utterance.start + frame * FRAME_MS)
        utterance.start = passage.end
        del self._probabilities[:frame]
        return passage

    def _speech_around(self, frame: int) -> float:
        return sum(self._probabilities[frame - _PAUSE_FRAMES // 2 : frame + _PAUSE_FRAMES // 2])

    def _passage_until(self, end: int) -> Passage:
        passage = Passage(self.earliest_start, end)
        self._last_end = end
        return passage
