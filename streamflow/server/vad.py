"""Finding speech in audio, with the Silero model."""

import functools
import importlib.metadata
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..audio import Audio
from .audio_filters import FilterChain

RATE = 16000
FRAME_MS = 32
SHORTEST_SPEECH_MS = 128
"""Anything briefer is a click or a knock."""

_FRAME, _CONTEXT = 512, 64
_FRAMES_AT_ONCE = 512
_HYSTERESIS = 0.15


@functools.cache
def load_model() -> Any:
    import onnxruntime

    # Importing the package would change the number of threads that torch uses.
    path = importlib.metadata.distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k_sequence.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])


class SpeechMeter:
    """The probability of speech in each frame of a stream, however that is split."""

    def __init__(self, rate: int) -> None:
        self._resampler = FilterChain(rate, RATE)
        self._samples = np.zeros(_CONTEXT, np.float32)
        self._state = [np.zeros((1, 1, 128), np.float32)] * 2

    def measure(self, audio: Audio) -> list[float]:
        samples = np.concatenate([self._samples, self._resampler.process(audio).samples])
        probabilities: list[float] = []
        while count := min((len(samples) - _CONTEXT) // _FRAME, _FRAMES_AT_ONCE):
            frames = np.lib.stride_tricks.sliding_window_view(samples, _CONTEXT + _FRAME)[: count * _FRAME : _FRAME]
            inputs = {"input": np.ascontiguousarray(frames), "h": self._state[0], "c": self._state[1]}
            measured, *self._state = load_model().run(None, inputs)
            probabilities += measured.ravel().tolist()
            samples = samples[count * _FRAME :]
        self._samples = samples
        return probabilities


class Utterance:
    """Follows a stream, frame by frame, from the first speech since `forget`. Times are in milliseconds."""

    def __init__(self, now: int = 0) -> None:
        self.now = now
        self.forget()

    def forget(self) -> None:
        self.start = self.end = self.speech = 0
        self._in_speech = False

    def advance(self, probability: float, threshold: float) -> None:
        self._in_speech = probability >= (max(threshold - _HYSTERESIS, threshold / 2) if self._in_speech else threshold)
        self.now += FRAME_MS
        if self._in_speech:
            self.start = self.start if self.speech else self.now - FRAME_MS
            self.end, self.speech = self.now, self.speech + FRAME_MS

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


def find_passages(probabilities: Sequence[float], division: Division) -> list[Passage]:
    """They hold all the speech, with padding, and do not overlap."""
    utterance, found = Utterance(), []
    for left, probability in zip(range(len(probabilities) - 1, -1, -1), probabilities, strict=True):
        utterance.advance(probability, division.threshold)
        if utterance.speech and (utterance.silence >= max(division.silence, 1) or not left):
            if utterance.speech >= SHORTEST_SPEECH_MS:
                found += _divided(utterance.start, utterance.end, probabilities, division.longest)
            utterance.forget()
    before = [0, *((earlier.end + later.start) // 2 for earlier, later in zip(found, found[1:], strict=False))]  # noqa: RUF007
    return [
        Passage(max(start - division.padding, earliest), int(min(end + division.padding, latest)))
        for (start, end), earliest, latest in zip(found, before, [*before[1:], math.inf], strict=False)
    ]


def _divided(start: int, end: int, probabilities: Sequence[float], longest: int) -> list[Passage]:
    """Cut where a quarter of a second is least like speech."""
    passages, reach = [], 4
    while end - start > longest:
        first, last = (start + longest // 3) // FRAME_MS, min(start + longest, end - longest // 6) // FRAME_MS
        cut = FRAME_MS * min(range(first, last), key=lambda frame: sum(probabilities[frame - reach : frame + reach]))
        passages.append(Passage(start, cut))
        start = cut
    return [*passages, Passage(start, end)]
