"""Subtitle cues, and the SRT and WebVTT files that hold them."""

import itertools
import math
import textwrap
from typing import NamedTuple

import numpy as np

from ...media.silero import FRAME_MS
from .uploads import Speech

_LINES = 2
_COLUMNS = 42


class Cue(NamedTuple):
    """Times are in milliseconds."""

    start: int
    end: int
    lines: list[str]


def cues_of(speech: Speech, text: str) -> list[Cue]:
    """As few as the text fits in. They share the time in which somebody speaks by their lengths."""
    lines = _wrap(" ".join(text.split()))
    groups = [lines[first : first + _LINES] for first in range(0, len(lines), _LINES)]
    written = np.cumsum([len("".join(group)) for group in groups])
    spoken = np.cumsum(speech.probabilities)
    frames = np.searchsorted(spoken, spoken[-1] * written[:-1] / written[-1])
    times = [speech.start, *(speech.start + FRAME_MS * int(frame) for frame in frames), speech.end]
    return [
        Cue(start, end, group)
        for (start, end), group in zip(itertools.pairwise(times), groups, strict=True)
    ]


def to_srt(cues: list[Cue]) -> str:
    return "".join(f"{number}\n{_block(cue, ',')}" for number, cue in enumerate(cues, 1))


def to_vtt(cues: list[Cue]) -> str:
    blocks = "".join(_block(cue, ".") for cue in cues)
    return "WEBVTT\n\n" + blocks.replace("&", "&amp;").replace("<", "&lt;")


def _wrap(text: str) -> list[str]:
    """Lines of even length, so that no cue is left with a word or two."""
    while "-->" in text:  # it would be read as a cue's times
        text = text.replace("-->", "->")
    fewest = textwrap.wrap(text, _COLUMNS, break_on_hyphens=False)
    if len(fewest) == 1:
        return fewest
    allowed = math.ceil(len(fewest) / _LINES) * _LINES
    longest_word = max(len(word) for word in text.split())
    narrowest = max(len(text) // allowed, longest_word if longest_word <= _COLUMNS else 1)
    for width in range(narrowest, _COLUMNS):
        lines = textwrap.wrap(text, width, break_on_hyphens=False)
        if len(lines) <= allowed:
            return lines
    return fewest


def _block(cue: Cue, point: str) -> str:
    text = "\n".join(cue.lines)
    return f"{_timestamp(cue.start, point)} --> {_timestamp(cue.end, point)}\n{text}\n\n"


def _timestamp(milliseconds: int, point: str) -> str:
    seconds, milliseconds = divmod(milliseconds, 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{seconds:02}{point}{milliseconds:03}"
