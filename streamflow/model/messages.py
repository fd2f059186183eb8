"""A conversation as an input: OpenAI's messages, with text and media parts."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, NotRequired

from pydantic import BeforeValidator, FailFast, Field, TypeAdapter, ValidationError, ValidationInfo
from typing_extensions import TypedDict

from ..encoding import from_base64
from ..errors import CONTEXT_FULL, RequestError, suggest
from ..media.audio import Audio
from .kinds import Intake, Kind
from .validation import as_name, require_portable

_ROLES = ("system", "developer", "user", "assistant", "tool")
# A part holds its data under the key that is its type.
MEDIA_OF_TYPE = {
    **dict.fromkeys(("input_audio", "audio_url", "audio"), "audio"),
    **dict.fromkeys(("image_url", "image"), "image"),
    **dict.fromkeys(("video_url", "video"), "video"),
}
_MAX_CHARACTERS = 1_000_000
MAX_PARTS = 4096
_MAX_URL_HEAD_LENGTH = 1024
_MALFORMED_CALL = "A call needs an `id`, and a `function` with a `name` and `arguments`."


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
    """Checks one request's messages as pydantic walks them, and owns its limits' counts."""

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
        return [self._message(message) for message in value]

    def finish(self) -> list[Any]:
        if not self._messages:
            raise RequestError("There are no messages.")
        if self._blank:
            raise RequestError("The messages are blank.")
        return []

    def _message(self, message: object) -> "_Message":
        path = f"{self._name}[{self._messages}]"
        self._messages += 1
        if not isinstance(message, dict):
            given = type(message).__name__
            raise RequestError(f"{path}: Expected a role and a content, not {given}.", path)
        fields = _fields(message)
        try:
            return _MESSAGE.validate_python(fields, context=self)
        except ValidationError as error:
            problem = error.errors()[0]
        key, *inner = problem["loc"]
        has_parts = key == "content" and fields["content"] is message.get("content")
        path += f".content[{inner[0]}]" if has_parts else f".{key}"
        raised: Exception = problem.get("ctx", {}).get("error", RequestError(_MALFORMED_CALL))
        refusal = raised.__cause__ or raised
        if not isinstance(refusal, RequestError):
            raise raised  # a fault in the media reader
        raise RequestError(f"{path}: {refusal}", path, refusal.code)

    def part(self, part: object, role: str | None) -> Any:
        self._parts += 1
        if self._parts > MAX_PARTS:
            raise RequestError(
                f"The messages have more than the limit of {MAX_PARTS} parts.", code=CONTEXT_FULL
            )
        if not isinstance(part, dict):
            return self.text(part)

        part_type = as_name(part.get("type"))
        if part_type == "text":
            return self.text(part.get("text"))
        if part_type not in MEDIA_OF_TYPE:
            advice = suggest(part_type, ["text", *MEDIA_OF_TYPE])
            raise RequestError(f"No part has the type {part_type!r:.80}. {advice}")
        if role != "user":
            raise RequestError("Only a user's message may hold media.")
        media = _media_part(part_type, part)
        self._blank = False
        return self._read(media)

    def text(self, text: object) -> str:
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


def _fields(message: dict[str, object]) -> dict[str, object]:
    """Returns the fields that the message's role has, with a list for each that may be one."""
    role = as_name(message.get("role"))
    content = message.get("content")
    fields = {"role": role, "content": _listed((content or "") if role == "assistant" else content)}
    if role == "tool":
        fields["tool_call_id"] = message.get("tool_call_id")
    elif role == "assistant" and message.get("tool_calls"):
        fields["tool_calls"] = _listed(message["tool_calls"])
    return fields


def _listed(value: object) -> object:
    return value if isinstance(value, list) and value else [value]


def _role(name: str, _: ValidationInfo) -> str:
    if name not in _ROLES:
        raise RequestError(f"There is no role {name!r}. {suggest('', _ROLES)}")
    return "system" if name == "developer" else name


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


def _check(read: Callable[[Any, ValidationInfo], object]) -> BeforeValidator:
    def validate(value: object, info: ValidationInfo) -> object:
        try:
            return read(value, info)
        except RequestError as error:  # pydantic notes the place of a ValueError only
            raise ValueError from error

    return BeforeValidator(validate)


_Text = Annotated[Any, _check(lambda text, info: info.context.text(text))]
_Part = Annotated[Any, _check(lambda part, info: info.context.part(part, info.data.get("role")))]


class _Function(TypedDict):
    name: _Part
    arguments: Annotated[Any, _check(lambda text, info: _parse_arguments(info.context.text(text)))]


class _ToolCall(TypedDict):
    id: _Text
    type: Annotated[str, _check(lambda *_: "function"), Field(default="function")]
    function: _Function


class _Message(TypedDict):
    """Its lists stop at the first error, so the limits bound the time taken on any input."""

    role: Annotated[str, _check(_role)]
    content: Annotated[list[_Part], FailFast()]
    tool_call_id: NotRequired[_Text]
    tool_calls: NotRequired[Annotated[list[_ToolCall], FailFast()]]


_MESSAGE = TypeAdapter(_Message)
