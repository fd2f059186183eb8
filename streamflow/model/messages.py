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
    """A conversation, which on edges is a `{"role": ..., "content": [...]}` for each message.

    A part of the content is a string, or else media. An assistant's message may have `tool_calls`,
    with their arguments parsed, and a tool's message has a `tool_call_id`.

    `reader` is called with the components' facts once for each request, and returns the function
    that decodes its media. That function runs on a thread of the front process, so that it delays
    no worker. Its errors are made to name the part.
    """

    reader: Callable[[Mapping[str, Any]], MediaReader]

    def intake(self, name: str, facts: Mapping[str, Any]) -> Intake:
        return _MessagesIntake(name, self.reader(facts))


class _MessagesIntake(Intake):
    """Checks one request's messages, and owns the counts behind its limits.

    The limits are checked part by part, so that the time taken is bounded however large the input
    is. A schema would read all of it first.
    """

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
        self._messages += len(value)
        return [
            self._message(f"{self._name}[{index}]", message)
            for index, message in enumerate(value, first)
        ]

    def finish(self) -> list[Any]:
        if not self._messages:
            raise RequestError("There are no messages.")
        if self._blank:
            raise RequestError("The messages are blank.")
        return []

    def _message(self, path: str, message: object) -> dict[str, Any]:
        with _errors_at(path):
            if not isinstance(message, dict):
                raise RequestError(f"Expected a role and a content, not {type(message).__name__}.")
        with _errors_at(f"{path}.role"):
            role = _role_named(as_name(message.get("role")))
        content = self._content(f"{path}.content", role, message.get("content"))

        checked: dict[str, Any] = {"role": role, "content": content}
        if role == "tool":
            with _errors_at(f"{path}.tool_call_id"):
                checked["tool_call_id"] = self._text(message.get("tool_call_id"))
        elif role == "assistant" and message.get("tool_calls"):
            calls = message["tool_calls"]
            if not isinstance(calls, list):
                calls = [calls]
            with _errors_at(f"{path}.tool_calls"):
                checked["tool_calls"] = [self._tool_call(call) for call in calls]
        return checked

    def _content(self, path: str, role: str, content: object) -> list[Any]:
        if role == "assistant" and not content:
            content = ""
        if not isinstance(content, list) or not content:
            with _errors_at(path):
                return [self._part(role, content)]

        parts = []
        for index, part in enumerate(content):
            with _errors_at(f"{path}[{index}]"):
                parts.append(self._part(role, part))
        return parts

    def _tool_call(self, call: object) -> dict[str, Any]:
        match call:
            case {"id": call_id, "function": {"name": name, "arguments": arguments_json}}:
                function = {
                    "name": self._part("assistant", name),
                    "arguments": _parse_arguments(self._text(arguments_json)),
                }
                return {"id": self._text(call_id), "type": "function", "function": function}
        raise RequestError("A call needs an `id`, and a `function` with a `name` and `arguments`.")

    def _part(self, role: str, part: object) -> Any:
        self._parts += 1
        if self._parts > MAX_PARTS:
            raise RequestError(
                f"The messages have more than the limit of {MAX_PARTS} parts.", code=CONTEXT_FULL
            )
        if not isinstance(part, dict):
            return self._text(part)

        part_type = as_name(part.get("type"))
        if part_type == "text":
            return self._text(part.get("text"))
        if part_type not in MEDIA_OF_TYPE:
            advice = suggest(part_type, ["text", *MEDIA_OF_TYPE])
            raise RequestError(f"No part has the type {part_type!r:.80}. {advice}")
        if role != "user":
            raise RequestError("Only a user's message may hold media.")
        media = _media_part(part_type, part)
        self._blank = False
        return self._read(media)

    def _text(self, text: object) -> str:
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
def _errors_at(path: str) -> Iterator[None]:
    """Makes a `RequestError` from the block start with `path`, and have it as its `param`."""
    try:
        yield
    except RequestError as error:
        raise RequestError(f"{path}: {error}", path, error.code) from None


def _role_named(name: str) -> str:
    if name not in _ROLES:
        raise RequestError(f"There is no role {name!r}. {suggest('', _ROLES)}")
    return _ROLES[name]


def _media_part(part_type: str, part: dict[str, Any]) -> MediaPart:
    kind = MEDIA_OF_TYPE[part_type]
    given = part.get(part_type)
    if isinstance(given, dict):
        source = given.get("url") or given.get("data")
        options = part | given
    else:
        source = given
        options = part

    accepted = (str, bytes, Audio) if kind == "audio" else (str, bytes)
    if not isinstance(source, accepted):
        raise RequestError(f"The part has no {kind} under {part_type!r}.")
    data = decode_data(source) if isinstance(source, str) else source
    return MediaPart(kind, data, options)


def _parse_arguments(text: str) -> Any:
    try:
        arguments = json.loads(text or "{}")
        require_portable(arguments)
    except (ValueError, RecursionError):
        raise RequestError(f"The arguments are not valid JSON: {as_name(text)!r}.") from None
    return arguments


def decode_data(source: str) -> bytes:
    """Decodes base64, or a data: URL."""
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
