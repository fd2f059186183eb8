"""One caller's WebSocket, and what each of the client's events does."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import Any, Literal

from fastapi import WebSocket, WebSocketDisconnect
from pydantic import BaseModel, Field

from ...errors import RequestError, StreamflowError, error_to_json, suggest
from ..audio_formats import AudioWriter
from ..http import parse_object, to_base64
from ..served import new_id
from .client_items import read_item
from .input_buffer import decode_audio
from .items import Item, Speech
from .line import Line
from .replies import Replies
from .settings import checked
from .turns import Turns

_MAX_EVENT_BYTES = 21 << 20  # the largest append, in base64
_UNSENT_BYTES = 16 << 20  # far more than a response leaves, so a slow listener can still interrupt it
_SET_BY_SESSION_ONLY = ("type", "include", "truncation")

log = logging.getLogger(__name__)


class _Update(BaseModel):
    session: dict[str, Any]


class _Append(BaseModel):
    audio: str


class _Create(BaseModel):
    item: dict[str, Any]
    previous_item_id: str | None = None


class _OfItem(BaseModel):
    item_id: str


class _Truncate(_OfItem):
    content_index: int = 0
    audio_end_ms: int = Field(ge=0)


class _Request(BaseModel):
    conversation: Literal["auto", "none"] = "auto"
    input: list[dict[str, Any]] | None = Field(None, max_length=1024)
    metadata: dict[str, str] | None = Field(None, max_length=16)


class _Respond(BaseModel):
    response: dict[str, Any] = {}


class _Cancel(BaseModel):
    response_id: str | None = None


class Connection:
    """A bad event is answered with `error`, changes nothing, and leaves the connection open."""

    def __init__(self, socket: WebSocket, line: Line) -> None:
        self._socket, self._line, self._id = socket, line, new_id("sess")
        self._media_hosts = socket.app.state.access.media_hosts
        self._replies = Replies(line)
        self._turns = Turns(line, self._replies)
        self._handlers: dict[str, tuple[type[BaseModel] | None, Callable[[Any], Awaitable[None]]]] = {
            "session.update": (_Update, self._update),
            "input_audio_buffer.append": (
                _Append,
                lambda event: self._turns.append(decode_audio(event.audio, "audio")),
            ),
            "input_audio_buffer.commit": (None, lambda _: self._turns.commit()),
            "input_audio_buffer.clear": (None, self._clear),
            "conversation.item.create": (_Create, self._create),
            "conversation.item.retrieve": (_OfItem, self._retrieve),
            "conversation.item.truncate": (_Truncate, self._truncate),
            "conversation.item.delete": (_OfItem, self._delete),
            "response.create": (_Respond, self._respond),
            "response.cancel": (_Cancel, self._cancel),
        }

    async def serve(self) -> None:
        line = self._line
        line.emit("session.created", session=line.settings.to_json(self._id))
        tasks = [line.spawn(self._receive()), line.spawn(line.outbox.deliver(self._socket.send_text))]
        try:
            with contextlib.suppress(WebSocketDisconnect, RuntimeError):  # sending to a client that has gone
                for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                    task.result()
        finally:
            line.close()

    async def _receive(self) -> None:
        while (frame := await self._socket.receive())["type"] != "websocket.disconnect":
            await self._dispatch(frame.get("text") or frame.get("bytes") or "")
            await self._line.outbox.drained_to(_UNSENT_BYTES)

    async def _dispatch(self, text: str | bytes) -> None:
        event_id = None
        try:
            if len(text) > _MAX_EVENT_BYTES:
                raise RequestError(f"The event is over the limit of {_MAX_EVENT_BYTES >> 20} MiB.")
            fields = parse_object(text)
            event_id = fields["event_id"] if isinstance(fields.get("event_id"), str) else None
            if (kind := str(fields.get("type"))) not in self._handlers:
                advice = suggest(kind[:80], self._handlers)
                raise RequestError(f"There is no event {kind!r:.80}. {advice}", "type", "invalid_event")
            schema, handle = self._handlers[kind]
            await handle(schema and checked(schema, fields))
        except Exception as error:
            if not isinstance(error, StreamflowError):
                log.exception("an event failed")
                error = StreamflowError(f"{type(error).__name__}: {error}")
            self._line.emit("error", error=error_to_json(error) | {"event_id": event_id})

    async def _update(self, event: _Update) -> None:
        line = self._line
        line.settings = line.settings.updated(line.served, event.session)
        line.emit("session.updated", session=line.settings.to_json(self._id))

    async def _clear(self, _: None) -> None:
        self._turns.clear()
        self._line.emit("input_audio_buffer.cleared")

    async def _create(self, event: _Create) -> None:
        line = self._line
        item = await read_item(line, event.item, "item", self._media_hosts)
        line.conversation.add(item, event.previous_item_id)
        line.conversation.announce("done", item)
        await line.report_transcripts(item)

    async def _retrieve(self, event: _OfItem) -> None:
        item = self._line.conversation.find(event.item_id, "retrieve")
        whole = item.to_json()
        for index, recording in item.recordings.items():
            writer = AudioWriter(self._line.settings.audio.input.format.name, recording.audio.rate)
            whole["content"][index]["audio"] = to_base64(await writer.write(recording.audio) + writer.close())
        self._line.emit("conversation.item.retrieved", item=whole)

    async def _truncate(self, event: _Truncate) -> None:
        conversation = self._line.conversation
        item = conversation.find(event.item_id, "truncate")
        if event.content_index != 0 or not (item.parts and isinstance(speech := item.parts[0], Speech)):
            raise RequestError("Only the audio of a response can be truncated.", "item_id", "unsupported_content_type")
        speech.cut_at = min(event.audio_end_ms / 1000, speech.seconds)
        conversation.revision += 1
        fields = event.model_dump() | {"audio_end_ms": round(speech.cut_at * 1000)}
        self._line.emit("conversation.item.truncated", **fields)
        self._replies.truncated(item)

    async def _delete(self, event: _OfItem) -> None:
        self._line.conversation.delete(self._line.conversation.find(event.item_id, "delete"))

    async def _respond(self, event: _Respond) -> None:
        line, request = self._line, checked(_Request, event.response, "response")
        if line.settings.type == "transcription":
            raise RequestError("A transcription session has no responses.", "type")
        changes = {name: value for name, value in event.response.items() if value is not None}
        kept = {name: value for name, value in changes.items() if name not in _SET_BY_SESSION_ONLY}
        settings = line.settings.updated(line.served, kept, "response")
        items = None if request.input is None else [await self._input(*each) for each in enumerate(request.input)]
        self._replies.create(settings, items, request.conversation == "auto", request.metadata)

    async def _input(self, index: int, fields: dict[str, Any]) -> Item:
        if fields.get("type") == "item_reference":
            return self._line.conversation.find(str(fields.get("id")), "reference")
        return await read_item(self._line, fields, f"response.input.{index}", self._media_hosts)

    async def _cancel(self, event: _Cancel) -> None:
        self._replies.cancel(event.response_id)
