"""What a conversation is made of."""

import asyncio
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ....errors import StreamflowError
from ....media.audio import Audio
from ...served import new_id
from ..transcripts import Transcript

_SPOKEN_BYTES_PER_SECOND = 14  # of UTF-8, which makes it about right for Chinese as well as English
_SILENT_PEAK = 0.01
_BYTES_PER_TOKEN = 4
_TOKENS_PER_SECOND = 13
_TOKENS_PER_IMAGE = 1000
_BROKEN_WORD = re.compile(r"[\w'\u2019-]+$")


class Recording:
    """A caller's audio. It is transcribed once, when something first needs that."""

    def __init__(
        self, audio: Audio, has_speech: bool, start: Callable[[Audio], "asyncio.Task[Any]"]
    ) -> None:
        """The task that `start` makes gives a `Transcript` or an error."""
        self.audio = audio
        self.has_speech = has_speech
        self._start = start
        self._task: asyncio.Task[Transcript | StreamflowError] | None = None

    @functools.cached_property
    def is_silent(self) -> bool:
        samples = self.audio.samples
        return (
            not self.has_speech
            and float(max(samples.max(initial=0), -samples.min(initial=0))) < _SILENT_PEAK
        )

    @property
    def text(self) -> str | None:
        """None unless the transcript is at hand."""
        if not self.has_speech:
            return ""
        done = self._task and self._task.done() and not self._task.cancelled()
        return (
            result.text
            if self._task and done and isinstance(result := self._task.result(), Transcript)
            else None
        )

    def begin(self) -> None:
        if self.has_speech and self._task is None:
            self._task = self._start(self.audio)

    async def transcript(self) -> Transcript | StreamflowError:
        self.begin()
        if self._task is None:
            return Transcript()
        # A waiter that is cancelled leaves it running for the others.
        await asyncio.wait([self._task])
        return Transcript() if self._task.cancelled() else self._task.result()

    def discard(self) -> None:
        if self._task:
            self._task.cancel()


@dataclass
class Speech:
    """A spoken reply, and how much of its text a given length of its audio says."""

    text: str = ""
    seconds: float = 0.0
    marks: list[tuple[float, int]] = field(default_factory=list)
    """From a model that knows: the seconds by which so many characters have been said."""
    complete: bool = False
    cut_at: float | None = None

    @property
    def heard(self) -> str:
        if self.cut_at is None or (self.complete and self.cut_at >= self.seconds - 0.001):
            return self.text
        whole = (
            self.seconds if self.complete else len(self.text.encode()) / _SPOKEN_BYTES_PER_SECOND
        )
        marks = [(0.0, 0), *(self.marks or [(max(whole, 1e-3), len(self.text))])]
        count = int(np.interp(min(self.cut_at, self.seconds), *np.array(marks).T))
        said = self.text[:count]
        following = self.text[count : count + 1]
        return (
            _BROKEN_WORD.sub("", said) if following.isalnum() and following < "\u0e00" else said
        ).rstrip()


Part = str | bytes | Recording | Speech
"""Bytes are an image's file."""


@dataclass(eq=False)
class Item:
    role: str
    """user, assistant or system; or else the item's type, function_call or function_call_output."""
    parts: list[Part] = field(default_factory=list)
    fields: dict[str, str] = field(default_factory=dict)
    """Those of a call or its output."""
    id: str = field(default_factory=lambda: new_id("item"))
    status: str = "completed"
    forgotten: bool = False
    """Whether the model no longer sees it."""
    leaving: bool = False
    """Whether it is to be forgotten, once the model has read the conversation without it."""

    @property
    def recordings(self) -> dict[int, Recording]:
        return {index: part for index, part in enumerate(self.parts) if isinstance(part, Recording)}

    @property
    def nbytes(self) -> int:
        media = sum(each.audio.samples.nbytes for each in self.recordings.values())
        return media + sum(
            len(part)
            for part in (*self.parts, *self.fields.values())
            if isinstance(part, str | bytes)
        )

    def estimate_tokens(self, transcribed: bool) -> float:
        texts = [*self.fields.values(), self.role]
        tokens = 4.0
        for part in self.parts:
            if isinstance(part, Recording) and not transcribed:
                tokens += part.audio.seconds * _TOKENS_PER_SECOND
            elif isinstance(part, bytes):
                tokens += _TOKENS_PER_IMAGE
            else:
                texts.append(
                    part
                    if isinstance(part, str)
                    else part.heard
                    if isinstance(part, Speech)
                    else part.text or ""
                )
        return tokens + len("".join(texts).encode()) / _BYTES_PER_TOKEN

    def to_json(self) -> dict[str, Any]:
        """Without its media, which could be more than a client takes in one message."""
        head = {"id": self.id, "object": "realtime.item", "status": self.status}
        if self.fields:
            return head | {"type": self.role, **self.fields}
        return head | {
            "type": "message",
            "role": self.role,
            "content": list(map(self._content, self.parts)),
        }

    def _content(self, part: Part) -> dict[str, Any]:
        match part:
            case Recording():
                return {"type": "input_audio", "transcript": part.text}
            case Speech():
                return {"type": "output_audio", "transcript": part.heard}
            case bytes():
                return {"type": "input_image"}
        return {"type": "output_text" if self.role == "assistant" else "input_text", "text": part}
