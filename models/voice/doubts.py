"""Telling when Whisper has invented, repeated or skipped words."""

import re
import statistics
from typing import Any

from .passages import Passage, halves, phrases

# Measured in a second of speech. English has about 13 letters, and other scripts at least as many
# bytes.
_MIN_BYTES = 9
_MAX_LETTERS = 24
_BYTES_PER_DIGIT = 5
_MIN_TO_SKIP_SECONDS = 1.5
_MIN_TO_HALVE_SECONDS = 4
_SKIPPED_SHARE = 0.15
# In letters: a few words twice running, or anything three times.
_REPEAT = re.compile(r"(.{6,200}?)\1|(.{2,5}?)\2\2")
_NOT_LETTERS = re.compile(r"[\W\d_]+")


def is_invented(passage: Passage, no_speech: float, logprobs: list[float]) -> bool:
    """Music and noises can pass for speech.

    The less clear the speech, the surer Whisper has to be of its words.
    """
    logprob = statistics.fmean(logprobs or [0])
    if passage.clear_speech_seconds < 0.2 and logprob < -1.5:
        return True
    if passage.clear_speech_seconds < 0.5 and no_speech > 0.4:
        return True
    return no_speech > 0.6 and logprob < -1  # the rule of Whisper's authors


def find_doubt(passage: Passage, text: str, hit_limit: bool) -> dict[str, Any] | None:
    """None if the text is plausible. Otherwise, as plain data:

    fault: `overrun` if it is more than can have been said, `repeat`, or `sparse` if it seems too
        little.
    parts: the passage's samples, cut so that each part can be decoded alone. Empty if it cannot be
        cut.
    margin: how near to the text's `spoken_length` that of the parts must be, to bear it out.
    """
    letters = _NOT_LETTERS.sub("", text).casefold()
    repeat = None if hit_limit else _REPEAT.search(letters)
    seconds = passage.speech_seconds
    if hit_limit or (repeat and len(letters) > _MAX_LETTERS * seconds):
        fault = "overrun"
        margin = 0.0
    elif repeat:
        fault = "repeat"
        margin = spoken_length(repeat[1] or repeat[2]) / 2
    elif seconds > _MIN_TO_SKIP_SECONDS and spoken_length(text) < _MIN_BYTES * seconds:
        fault = "sparse"
        margin = spoken_length(text) * _SKIPPED_SHARE
    else:
        return None

    parts = phrases(passage)
    if len(parts) == 1:
        parts = halves(passage) if seconds > _MIN_TO_HALVE_SECONDS else []
    return {"fault": fault, "parts": [part.samples for part in parts], "margin": margin}


def spoken_length(text: str) -> int:
    """Roughly in proportion to the time that it takes to say, in any script."""
    digits = sum(map(str.isdigit, text))
    return len(_NOT_LETTERS.sub("", text).encode()) + _BYTES_PER_DIGIT * digits


def length_before_loop(tokens: list[int]) -> int:
    """How many tokens to keep so that a phrase which repeats to the end is left only once."""
    kept = len(tokens)
    for period in range(1, len(tokens) // 2 + 1):
        end = len(tokens)
        while end > period and tokens[end - 1] == tokens[end - 1 - period]:
            end -= 1
        if len(tokens) - end >= period:
            kept = min(kept, end)
    return kept
