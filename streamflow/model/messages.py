"""A conversation as an input: OpenAI's messages, with text and media parts."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..encoding import from_base64
from ..errors import CONTEXT_FULL, RequestError, suggest
from ..media.audio import Audio
from .kinds import Intake, Kind
from .validation import as_name, require_portable

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}
# A part holds its data under the key that is its type.
MEDIA_OF_TYPE = {
    **dict.fromkeys(("input_audio", "audio_url", "audio"), "audio"),
    **dict.fromkeys(("image_url", "image"), "image"),
    **dict.fromkeys(("video_url", "video"), "video"),
}
_MAX_CHARACTERS = 1_000_000
MAX_PARTS = 4096
_MAX_URL_HEAD_LENGTH = 1024


class MediaPart(NamedTuple):
    kind: str
    """audio, image or video."""
    data: Any
    """A file's bytes, or `Audio`."""
    options: Mapping[str, Any]
    """The fields that came beside the data."""


MediaReader = Callable[[MediaPart], Any]


@dataclass(frozen=True)
class MessagesKind(Kind):
    """On edges, an item `{"role": ..., "content": [...]}` for each message.

    A part is a string, or else media. An assistant's may have `tool_calls`, with their arguments
    parsed, and a tool's has a `tool_call_id`.

    `reader` is called with the components' facts once for each request, and gives the function that
    decodes its media. That runs on a thread of the front process, so that it delays no worker. Its
    errors are made to name the part.
    """

    reader: Callable[[Mapping[str, Any]], MediaReader]

    def intake(self, name: str, facts: Mapping[str, Any]) -> Intake:
        return _MessagesIntake(name, self.reader(facts))


class _MessagesIntake(Intake):
    def __init__(self, name: str, read: MediaReader) -> None:
        self._name = name
        self._read = read
        self._messages = 0
        self._parts = 0
        self._characters = 0
        self._blank = True

    def accept(self, value: Any) -> list[Any]:
        if not isinstance(value, list):
            raise RequestError(
                f"Input {self._name!r} must be a list of messages, not {type(value).__name__}."
            )
        first = self._messages
        self._messages = self._messages + len(value)
        return [
            self._message(f"{self._name}[{index}]", message)
            for index, message in enumerate(value, first)
        ]

    def finish(self) -> list[Any]:
        if self._blank:
            raise RequestError(
                "The messages are blank." if self._messages else "There are no messages."
            )
        return []

    def _message(self, where: str, message: Any) -> dict[str, Any]:
        with _naming(where):
            if not isinstance(message, dict):
                raise RequestError(f"Expected a role and a content, not {type(message).__name__}.")
        with _naming(f"{where}.role"):
            named = as_name(message.get("role"))
            if (role := _ROLES.get(named)) is None:
                raise RequestError(f"There is no role {named!r}. {suggest('', _ROLES)}")
        content = message.get("content")
        parts = []
        if isinstance(content, list) and content:
            places = {f"{where}.content[{index}]": part for index, part in enumerate(content)}
        else:
            places = {f"{where}.content": "" if role == "assistant" and not content else content}
        for place, part in places.items():
            with _naming(place):
                parts.append(self._part(role, part))
        checked: dict[str, Any] = {"role": role, "content": parts}
        if role == "tool":
            with _naming(f"{where}.tool_call_id"):
                checked["tool_call_id"] = self._text(message.get("tool_call_id"))
        elif role == "assistant" and (calls := message.get("tool_calls")):
            with _naming(f"{where}.tool_calls"):
                checked["tool_calls"] = list(
                    map(self._tool_call, calls if isinstance(calls, list) else [calls])
                )
        return checked

    def _tool_call(self, call: Any) -> dict[str, Any]:
        match call:
            case {"id": call_id, "function": {"name": name, "arguments": written}}:
                function = {
                    "name": self._part("assistant", name),
                    "arguments": _arguments(self._text(written)),
                }
                return {"id": self._text(call_id), "type": "function", "function": function}
        raise RequestError("A call needs an `id`, and a `function` with a `name` and `arguments`.")

    def _part(self, role: str, part: Any) -> Any:
        self._parts += 1
        if self._parts > MAX_PARTS:
            raise RequestError(
                f"The messages have more than the limit of {MAX_PARTS} parts.", code=CONTEXT_FULL
            )
        if not isinstance(part, dict):
            return self._text(part)
        if (part_type := as_name(part.get("type"))) == "text":
            return self._text(part.get("text"))
        if part_type not in MEDIA_OF_TYPE:
            raise RequestError(
                f"No part has the type {part_type!r:.80}. "
                f"{suggest(part_type, ['text', *MEDIA_OF_TYPE])}"
            )
        if role != "user":
            raise RequestError("Only a user's message may hold media.")
        kind = MEDIA_OF_TYPE[part_type]
        given = part.get(part_type)
        options = part | given if isinstance(given, dict) else part
        source = given.get("url") or given.get("data") if isinstance(given, dict) else given
        if not isinstance(source, (str, bytes, Audio) if kind == "audio" else (str, bytes)):
            raise RequestError(f"The part has no {kind} under {part_type!r}.")
        self._blank = False
        return self._read(
            MediaPart(kind, decode_data(source) if isinstance(source, str) else source, options)
        )

    def _text(self, text: Any) -> str:
        if not isinstance(text, str):
            raise RequestError(f"Expected text, not {as_name(text)}.")
        self._characters += len(text)
        if self._characters > _MAX_CHARACTERS:
            raise RequestError(
                f"The messages are longer than the limit of {_MAX_CHARACTERS:,} characters.",
                code=CONTEXT_FULL,
            )
        require_portable(text)
        self._blank = self._blank and not text.strip()
        return text


@contextlib.contextmanager
def _naming(where: str) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(f"{where}: {error}", where, error.code) from None


def _arguments(written: str) -> Any:
    try:
        require_portable(arguments := json.loads(written or "{}"))
    except (ValueError, RecursionError):
        raise RequestError(f"The arguments are not valid JSON: {as_name(written)!r}.") from None
    return arguments


def decode_data(source: str) -> bytes:
    """From base64, or a data: URL."""
    start = 0
    if source[:5].lower() == "data:":
        start = source.find(",", 0, _MAX_URL_HEAD_LENGTH) + 1
    elif "://" in source[:16]:
        raise RequestError("This URL is not fetched. Send the file itself, as a base64 data: URL.")
    try:
        return from_base64(source, start, lenient=True)
    except ValueError:
        raise RequestError(
            "The data is not valid base64. Send the file itself: a path is never read."
        ) from None
