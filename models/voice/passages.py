"""Cutting a recording into passages of speech that Whisper hears well."""

import dataclasses
import itertools
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from streamflow import Audio

INPUT_RATE = 16000
WINDOW_SECONDS = 30

_FRAME = 512  # that of `Audio.speech_probabilities`
_FRAMES_PER_SECOND = INPUT_RATE / _FRAME
_MAYBE_SPEECH = 0.35
_CLEAR_SPEECH = 0.8
_MIN_SPEECH_FRAMES = 4
_SHORTEST_PAUSE_FRAMES = 3
_SENTENCE_PAUSE_FRAMES = 6
_SILENT_SHARE = 0.01
_LEVEL_FRAMES = 25
_FAINT_SHARE = 0.25
_RAISED_SHARE = 0.6
_MIN_FAINT_FRAMES = 12
_MAX_GAIN = 50
_CUT_SPACING_FRAMES = 16
_NEARBY_FRAMES = 64

Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Passage:
    samples: Floats
    speech: Floats
    """The probability of speech in each frame."""
    likely_language: str | None = None

    @property
    def seconds(self) -> float:
        return len(self.samples) / INPUT_RATE

    @property
    def speech_seconds(self) -> float:
        return np.count_nonzero(self.speech >= _MAYBE_SPEECH) / _FRAMES_PER_SECOND

    @property
    def clear_speech_seconds(self) -> float:
        return np.count_nonzero(self.speech >= _CLEAR_SPEECH) / _FRAMES_PER_SECOND

    @property
    def has_speech(self) -> bool:
        return bool(np.count_nonzero(self.speech >= _MAYBE_SPEECH) >= _MIN_SPEECH_FRAMES)

    def loudness(self) -> Floats:
        """The root mean square of each frame, without any offset."""
        frames = self.samples[: len(self.speech) * _FRAME].reshape(-1, _FRAME)
        loudness: Floats = frames.std(1)
        return loudness

    def likely_in(self, language: str) -> "Passage":
        return dataclasses.replace(self, likely_language=language)

    def cut_at(self, frames: list[int]) -> list["Passage"]:
        samples = np.split(self.samples, [frame * _FRAME for frame in frames])
        speech = np.split(self.speech, frames)
        return [Passage(*each, self.likely_language) for each in zip(samples, speech, strict=True)]


def find_passages(samples: Floats, likely_language: str | None) -> list[Passage]:
    """Each fits Whisper's window.

    Those without speech are left out, since Whisper would invent words for them.
    """
    speech = np.array(Audio(samples, INPUT_RATE).speech_probabilities(), np.float32)
    rest = Passage(samples, speech, likely_language)
    passages = []
    longest = int(WINDOW_SECONDS * _FRAMES_PER_SECOND)
    while rest.seconds > WINDOW_SECONDS:
        window, _ = rest.cut_at([longest])
        passage, rest = rest.cut_at(
            [_best_cut(window, longest // 2, longest - _SENTENCE_PAUSE_FRAMES)]
        )
        passages.append(passage)
    return [_levelled(passage) for passage in [*passages, rest] if passage.has_speech]


def join(passages: list[Passage]) -> Passage:
    samples = np.concatenate([passage.samples for passage in passages])
    speech = np.concatenate([passage.speech for passage in passages])
    return Passage(samples, speech)


def sentences(passage: Passage, least_seconds: float, most_seconds: float) -> list[Passage]:
    """Cut at long pauses, into parts with `least_seconds` of speech.

    Those with over `most_seconds` are halved.
    """
    cuts = [middle for middle, length in _pauses(passage) if length >= _SENTENCE_PAUSE_FRAMES]
    return [
        piece
        for part in _parts(passage, cuts, least_seconds)
        for piece in _no_longer_than(most_seconds, part)
    ]


def phrases(passage: Passage) -> list[Passage]:
    """Cut at long pauses or, if it has none, at the longest that it has."""
    pauses = _pauses(passage)
    longest = max((length for _, length in pauses), default=0)
    cuts = [
        middle for middle, length in pauses if length >= min(_SENTENCE_PAUSE_FRAMES, longest - 1)
    ]
    return _parts(passage, cuts, _MIN_SPEECH_FRAMES / _FRAMES_PER_SECOND)


def halves(passage: Passage) -> list[Passage]:
    """Each has at least a third of the speech."""
    spoken = np.flatnonzero(passage.speech >= _MAYBE_SPEECH).tolist()
    return passage.cut_at(
        [_best_cut(passage, spoken[len(spoken) // 3], spoken[len(spoken) * 2 // 3])]
    )


def nearby_cuts(passage: Passage, cut: int) -> list[int]:
    """Frames at which it might be cut instead of `cut`, with that one.

    No others, if that is in a long pause.
    """
    for middle, length in _pauses(passage):
        if length >= _SENTENCE_PAUSE_FRAMES and abs(cut - middle) <= length / 2:
            return [cut]
    earliest = max(cut - _NEARBY_FRAMES, cut // 2)
    latest = min(cut + _NEARBY_FRAMES, (cut + len(passage.speech)) // 2)
    starts = range(earliest, latest, _CUT_SPACING_FRAMES)
    return sorted(
        {
            cut,
            *(
                _best_cut(passage, start, min(start + _CUT_SPACING_FRAMES, latest))
                for start in starts
            ),
        }
    )


def either_side(passage: Passage, cut: int, seconds: float) -> list[Passage]:
    """What comes just before the frame `cut`, and just after it."""
    frames = int(seconds * _FRAMES_PER_SECOND)
    return passage.cut_at([max(cut - frames, 0), cut, cut + frames])[1:3]


def _no_longer_than(seconds: float, passage: Passage) -> list[Passage]:
    if passage.speech_seconds <= seconds:
        return [passage]
    return [piece for half in halves(passage) for piece in _no_longer_than(seconds, half)]


def _parts(passage: Passage, cuts: list[int], least_seconds: float) -> list[Passage]:
    spoken = np.cumsum(passage.speech >= _MAYBE_SPEECH) / _FRAMES_PER_SECOND
    kept = []
    before = 0.0
    for cut in cuts:
        if min(spoken[cut] - before, spoken[-1] - spoken[cut]) >= least_seconds:
            kept.append(cut)
            before = spoken[cut]
    return passage.cut_at(kept)


def _pauses(passage: Passage) -> list[tuple[int, int]]:
    """The middle frame and the length of each, but for those at the ends."""
    loudness = passage.loudness()
    quiet = (passage.speech < _MAYBE_SPEECH) | (loudness < _SILENT_SHARE * loudness.max())
    changes = np.flatnonzero(np.diff(quiet)) + 1
    return [
        ((start + end) // 2, end - start)
        for start, end in itertools.pairwise(changes.tolist())
        if quiet[start] and end - start >= _SHORTEST_PAUSE_FRAMES
    ]


def _best_cut(passage: Passage, earliest: int, latest: int) -> int:
    """The frame around which there is least speech and least sound."""
    loudness = passage.loudness()
    activity = passage.speech + loudness / (loudness.max() or 1)
    around = np.convolve(activity, np.ones(_SENTENCE_PAUSE_FRAMES), "same")
    return earliest + int(around[earliest:latest].argmin())


def _levelled(passage: Passage) -> Passage:
    """Whisper takes a faint voice beside a loud one for background, and skips it.

    So the faint one is raised.
    """
    spoken = passage.speech >= _MAYBE_SPEECH
    padded = np.pad(passage.loudness() * spoken, _LEVEL_FRAMES // 2)
    levels = sliding_window_view(padded, _LEVEL_FRAMES).max(1)[spoken]
    top = levels.max()
    if np.count_nonzero(levels < _FAINT_SHARE * top) < _MIN_FAINT_FRAMES:
        return passage
    # Ordinary stress is left alone.
    gains = (_RAISED_SHARE * top / levels.clip(min=top / _MAX_GAIN)).clip(min=1)
    centres = (np.flatnonzero(spoken) + 0.5) * _FRAME
    raised = passage.samples * np.interp(np.arange(len(passage.samples)), centres, gains)
    return dataclasses.replace(passage, samples=raised.clip(-1, 1).astype(np.float32))
