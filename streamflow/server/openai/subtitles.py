"""Subtitle cues, and the SRT and WebVTT files that hold them."""

import itertools
import math
import textwrap
from typing import NamedTuple

import numpy as np

from ...media.silero import FRAME_MS
from .uploads import Speech

_MAX_LINES = 2
_MAX_COLUMNS = 42


class Cue(NamedTuple):
    """The lines that are shown together. Times are in milliseconds."""

    start: int
    end: int
    lines: list[str]


def cues_of(speech: Speech, text: str) -> list[Cue]:
    """Splits the text into as few cues as it fits in.

    The cues share the time in which somebody speaks, in proportion to their lengths.
    """
    lines = _wrap(" ".join(text.split()))
    groups = [lines[first : first + _MAX_LINES] for first in range(0, len(lines), _MAX_LINES)]

    written = np.cumsum([len("".join(group)) for group in groups])
    spoken = np.cumsum(speech.probabilities)
    frames = np.searchsorted(spoken, spoken[-1] * written[:-1] / written[-1])
    boundaries = [speech.start + FRAME_MS * int(frame) for frame in frames]
    times = [speech.start, *boundaries, speech.end]
    return [
        Cue(start, end, group)
        for (start, end), group in zip(itertools.pairwise(times), groups, strict=True)
    ]


def to_srt(cues: list[Cue]) -> str:
    return "".join(f"{number}\n{_format_cue(cue, ',')}" for number, cue in enumerate(cues, 1))


def to_vtt(cues: list[Cue]) -> str:
    blocks = "".join(_format_cue(cue, ".") for cue in cues)
    return "WEBVTT\n\n" + blocks.replace("&", "&amp;").replace("<", "&lt;")


def _wrap(text: str) -> list[str]:
    """Wraps the text in lines of even length, so that no cue is left with a word or two."""
    while "-->" in text:  # an arrow would be read as a cue's times
        text = text.replace("-->", "->")
    full_lines = textwrap.wrap(text, _MAX_COLUMNS, break_on_hyphens=False)
    if len(full_lines) == 1:
        return full_lines

    # Use the narrowest lines that need no more cues.
    max_lines = math.ceil(len(full_lines) / _MAX_LINES) * _MAX_LINES
    longest_word = max(len(word) for word in text.split())
    unbroken_width = longest_word if longest_word <= _MAX_COLUMNS else 1
    min_width = max(len(text) // max_lines, unbroken_width)
    for width in range(min_width, _MAX_COLUMNS):
        lines = textwrap.wrap(text, width, break_on_hyphens=False)
        if len(lines) <= max_lines:
            return lines
    return full_lines


def _format_cue(cue: Cue, decimal_mark: str) -> str:
    text = "\n".join(cue.lines)
    start = _timestamp(cue.start, decimal_mark)
    end = _timestamp(cue.end, decimal_mark)
    return f"{start} --> {end}\n{text}\n\n"


def _timestamp(milliseconds: int, decimal_mark: str) -> str:
    seconds, milliseconds = divmod(milliseconds, 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{seconds:02}{decimal_mark}{milliseconds:03}"
