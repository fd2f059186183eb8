"""OpenAI's POST /v1/chat/completions, for any model with a task `chat` or, for speech, `converse`."""

import base64
import json
import secrets
import time
from collections import OrderedDict
from collections.abc import AsyncIterator
from typing import Any, Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel

from ..api.wire import MAX_MESSAGE_BYTES
from ..errors import RequestError, StreamflowError, error_to_json
from ..model.validation import validate_request
from ..partitions.session import Session
from .audio_formats import AudioWriter
from .http import SessionResponse, VoiceName, read_object

router = APIRouter()

_PASSED_ON = ("seed", "temperature", "top_p", "top_k", "repetition_penalty", "max_tokens", "ignore_eos")
# Fields that would change the reply and are not honoured, each with the value that asks for nothing.
_NEUTRAL: dict[str, Any] = {
    "n": 1,
    "stop": [],
    "tools": [],
    "functions": [],
    "logprobs": False,
    "logit_bias": {},
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "response_format": {"type": "text"},
}
_AUDIO_LIFETIME_SECONDS = 3600
_REMEMBERED_CHARACTERS = 32 << 20


class _AudioOptions(BaseModel):
    voice: VoiceName = None
    format: Literal["wav", "pcm16", "mp3", "opus", "aac", "flac"] | None = None


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _Body(BaseModel):
    """Unknown fields are ignored. The task checks the messages, and the fields that are passed on."""

    model: str = ""
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    modalities: list[Literal["text", "audio"]] | None = None
    audio: _AudioOptions | None = None


class Transcripts:
    """What recent spoken replies said, since a later message may give only a reply's id."""

    def __init__(self) -> None:
        self._texts: OrderedDict[str, str] = OrderedDict()
        self._characters = 0

    def remember(self, audio_id: str, text: str) -> None:
        self._texts[audio_id] = text
        self._characters += len(audio_id) + len(text)
        while self._characters > _REMEMBERED_CHARACTERS:
            self._characters -= sum(map(len, self._texts.popitem(last=False)))

    def resolve(self, index: int, message: Any) -> Any:
        match message:
            case {"role": "assistant", "audio": dict(audio)} if not message.get("content"):
                text = audio.get("transcript")
                if (text := self._texts.get(str(audio.get("id"))) if text is None else text) is None:
                    where = f"messages[{index}].audio.id"
                    raise RequestError(f"{where}: No recent reply has this id. Send its text as `content`.", where)
                return message | {"content": text}
        return message


class _Reply:
    def __init__(self, session: Session, body: _Body, writer: AudioWriter | None, transcripts: Transcripts) -> None:
        self._session, self._body, self._writer, self._transcripts = session, body, writer, transcripts
        created = int(time.time())
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": created, "model": body.model}
        self._audio_id, self._expires_at = f"audio_{secrets.token_hex(12)}", created + _AUDIO_LIFETIME_SECONDS
        self._text = ""
        self._counts: dict[str, Any] = {}

    async def whole(self) -> AsyncIterator[bytes]:
        sound = b"".join([piece async for piece in self._pieces() if isinstance(piece, bytes)])
        message: dict[str, Any] = {"role": "assistant", "content": self._text, "refusal": None}
        if self._writer:
            audio = {"data": _base64(self._writer.sealed(sound)), "transcript": self._text}
            message |= {"content": None, "audio": {"id": self._audio_id, "expires_at": self._expires_at, **audio}}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": self._finish_reason()}
        reply = self._head | {"object": "chat.completion", "choices": [choice], "usage": self._usage()}
        yield json.dumps(reply).encode()

    async def events(self) -> AsyncIterator[bytes]:
        opening = self._delta({"role": "assistant", "content": None if self._writer else ""})
        try:
            async for piece in self._pieces():  # nothing is sent before the first, so an early error keeps its status
                field = {"transcript": piece} if isinstance(piece, str) else {"data": _base64(piece)}
                yield opening + self._delta(
                    {"audio": {"id": self._audio_id, **field}} if self._writer else {"content": piece}
                )
                opening = b""
        except StreamflowError as error:
            if opening:
                raise
            yield _event({"error": error_to_json(error)})
            return
        closing = {"audio": {"id": self._audio_id, "expires_at": self._expires_at}} if self._writer else {}
        yield opening + self._delta(closing, self._finish_reason())
        if self._body.stream_options.include_usage:
            yield self._chunk([], usage=self._usage())
        yield b"data: [DONE]\n\n"

    async def _pieces(self) -> AsyncIterator[str | bytes]:
        try:
            async for name, value in self._session:
                if name == "text":
                    self._text += value
                    yield value
                elif name == "audio" and self._writer and (encoded := await self._writer.write(value)):
                    yield encoded
                elif name == "usage":
                    self._counts = value
            if self._writer and (encoded := self._writer.close()):
                yield encoded
        finally:
            if self._writer:  # a client that interrupts a reply still refers to it
                self._transcripts.remember(self._audio_id, self._text)

    def _delta(self, delta: dict[str, Any], finish_reason: str | None = None) -> bytes:
        return self._chunk([{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}])

    def _chunk(self, choices: list[Any], **fields: Any) -> bytes:
        return _event(self._head | {"object": "chat.completion.chunk", "choices": choices, **fields})

    def _finish_reason(self) -> str:
        return str(self._counts.get("finish_reason", "stop"))

    def _usage(self) -> dict[str, Any]:
        prompt, completion, cached = (
            self._counts.get(f"{what}_tokens", 0) for what in ("prompt", "completion", "cached")
        )
        counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}


@router.post("/v1/chat/completions")
async def chat(request: Request) -> SessionResponse:
    fields = await read_object(request, MAX_MESSAGE_BYTES)
    supervisor, transcripts = request.app.state.supervisor, request.app.state.transcripts
    if not isinstance(messages := fields.pop("messages", None), list):
        raise RequestError("messages: A list of messages is required.", "messages")
    body: _Body = validate_request(_Body, {"model": supervisor.topology.model_name} | fields)
    for name, neutral in _NEUTRAL.items():
        if fields.get(name) not in (None, neutral):
            raise RequestError(f"`{name}` is not supported; leave it out.", name)

    aloud = "audio" in body.modalities if body.modalities else body.audio is not None
    task, served = "converse" if aloud else "chat", supervisor.topology.tasks
    if task not in served:
        param = "modalities" if {"chat", "converse"}.intersection(served) else None
        raise RequestError(
            f"The topology that is being served gives no {'spoken' if aloud else 'text-only'} replies.", param
        )
    params = {name: fields.get(name) for name in _PASSED_ON}
    renamed = {"voice": "audio.voice"}
    if fields.get("max_completion_tokens") is not None:
        params["max_tokens"], renamed["max_tokens"] = fields["max_completion_tokens"], "max_completion_tokens"
    writer = None
    if aloud:
        options = body.audio or _AudioOptions()
        params["voice"] = options.voice
        rate = supervisor.topology.model.tasks[task].outputs["audio"].rate
        writer = AudioWriter((options.format or ("pcm" if body.stream else "wav")).removesuffix("16"), rate)

    def reword(error: StreamflowError) -> StreamflowError:
        return RequestError(str(error), renamed[error.param]) if error.param in renamed else error

    try:
        inputs = {"messages": [transcripts.resolve(*numbered) for numbered in enumerate(messages)]}
        session = await supervisor.open(task, params, inputs)
    except RequestError as error:
        raise reword(error) from None
    reply = _Reply(session, body, writer, transcripts)
    if body.stream:
        return SessionResponse(session, reply.events(), "text/event-stream", reword)
    return SessionResponse(session, reply.whole(), "application/json", reword)


def _event(value: dict[str, Any]) -> bytes:
    return b"data: " + json.dumps(value).encode() + b"\n\n"


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
