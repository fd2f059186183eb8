"""One caller's WebSocket, and what each of the client's events does."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import Any, Literal

from fastapi import WebSocket, WebSocketDisconnect
from pydantic import BaseModel, Field

from ....errors import RequestError, StreamflowError, error_to_json, suggest
from ....media.audio_encoder import AudioWriter
from ...served import new_id
from ...sliced_json import parse_object
from .client_items import has_media, read_item
from .inbox import Event, Inbox
from .input_buffer import decode_audio
from .items import Item, Speech
from .line import Line
from .replies import Replies
from .settings import checked
from .turns import Turns

_MAX_EVENT_BYTES = 21 << 20  # the largest append, in base64
# Far more than a response leaves, so a slow listener can still interrupt it.
_UNSENT_BYTES = 16 << 20
_MAX_EVENT_ID_LENGTH = 4096
_MAX_INPUT_ITEMS = 1024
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
    input: list[dict[str, Any]] | None = Field(None, max_length=_MAX_INPUT_ITEMS)
    metadata: dict[str, str] | None = Field(None, max_length=16)


class _Respond(BaseModel):
    response: dict[str, Any] = {}


class _Cancel(BaseModel):
    response_id: str | None = None


class Connection:
    """A bad event is answered with `error`, changes nothing, and leaves the connection open.

    Events are handled in order, except that one which stops a response does not wait for media to
    be read.
    """

    def __init__(self, socket: WebSocket, line: Line) -> None:
        self._socket = socket
        self._line = line
        self._id = new_id("sess")
        self._media_hosts = socket.app.state.access.media_hosts
        self._inbox = Inbox()
        self._replies = Replies(line)
        self._turns = Turns(line, self._replies)
        self._handlers: dict[
            str, tuple[type[BaseModel] | None, Callable[[Any], Awaitable[None]]]
        ] = {
            "session.update": (_Update, self._update),
            "input_audio_buffer.append": (_Append, self._append),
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
        jobs = (
            self._receive(),
            self._handle_in_order(),
            line.outbox.deliver(self._socket.send_text),
        )
        tasks = [line.spawn(job) for job in jobs]
        try:
            # Sending to a client that has gone.
            with contextlib.suppress(WebSocketDisconnect, RuntimeError):
                for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                    task.result()
        finally:
            line.close()

    async def _receive(self) -> None:
        while (frame := await self._socket.receive())["type"] != "websocket.disconnect":
            data = frame["bytes"]
            try:
                if len(data) > _MAX_EVENT_BYTES:
                    raise RequestError(
                        f"The event is over the limit of {_MAX_EVENT_BYTES >> 20} MiB."
                    )
                event = Event(await parse_object(data, "The event"), len(data))
            except RequestError as error:
                event = Event({}, 0, error)
            await self._inbox.put(event)
            await asyncio.sleep(0)  # `receive` does not give way while it has messages

    async def _handle_in_order(self) -> None:
        while True:
            event = await self._inbox.take()
            if _reads_media(event):
                await self._handle_while_listening(event)
            else:
                await self._dispatch(event)
            await self._line.outbox.drained_to(_UNSENT_BYTES)
            await asyncio.sleep(0)

    async def _handle_while_listening(self, slow: Event) -> None:
        reading = self._line.spawn(self._dispatch(slow))
        reading.add_done_callback(lambda _: self._inbox.wake())
        earlier = [slow]
        seen = 0
        while not reading.done():
            if (event := await self._inbox.peek(seen)) is None or reading.done():
                continue
            if self._stops_a_response(event):
                self._inbox.remove(event)
                await self._dispatch(event)
            elif asked := _request_cancelled_by(event, earlier):
                # It is answered and cancelled now, and its input is never read.
                earlier.remove(asked)
                self._inbox.remove(event)
                if asked is slow:
                    reading.cancel()
                else:
                    self._inbox.remove(asked)
                    seen -= 1
                await self._dispatch(
                    Event(asked.fields | {"response": _options(asked) | {"input": []}}, 0)
                )
                await self._dispatch(event)
            else:
                earlier.append(event)
                seen += 1
            await asyncio.sleep(0)

    def _stops_a_response(self, event: Event) -> bool:
        if event.type == "response.cancel":
            return self._replies.in_progress(event.fields.get("response_id")) is not None
        if event.type == "conversation.item.truncate":
            return any(
                item.id == event.fields.get("item_id") for item in self._line.conversation.items
            )
        return False

    async def _dispatch(self, event: Event) -> None:
        try:
            if event.error:
                raise event.error
            if event.type not in self._handlers:
                advice = suggest(event.type, self._handlers)
                raise RequestError(
                    f"There is no event {event.type!r:.80}. {advice}", "type", "invalid_event"
                )
            schema, handle = self._handlers[event.type]
            await handle(schema and checked(schema, event.fields))
        except Exception as error:
            if not isinstance(error, StreamflowError):
                log.exception("an event failed")
                error = StreamflowError(f"{type(error).__name__}: {error}")
            given = event.fields.get("event_id")
            event_id = given[:_MAX_EVENT_ID_LENGTH] if isinstance(given, str) else None
            self._line.emit("error", error=error_to_json(error) | {"event_id": event_id})

    async def _append(self, event: _Append) -> None:
        await self._turns.append(await decode_audio(event.audio, "audio"))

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
            whole["content"][index]["audio"] = memoryview(
                await writer.write(recording.audio) + writer.close()
            )
        await self._line.outbox.emit_large("conversation.item.retrieved", item=whole)

    async def _truncate(self, event: _Truncate) -> None:
        conversation = self._line.conversation
        item = conversation.find(event.item_id, "truncate")
        if event.content_index != 0 or not (
            item.parts and isinstance(speech := item.parts[0], Speech)
        ):
            raise RequestError(
                "Only the audio of a response can be truncated.",
                "item_id",
                "unsupported_content_type",
            )
        speech.cut_at = min(event.audio_end_ms / 1000, speech.seconds)
        conversation.revision += 1
        fields = event.model_dump() | {"audio_end_ms": round(speech.cut_at * 1000)}
        self._line.emit("conversation.item.truncated", **fields)
        self._replies.truncated(item)

    async def _delete(self, event: _OfItem) -> None:
        self._line.conversation.delete(self._line.conversation.find(event.item_id, "delete"))

    async def _respond(self, event: _Respond) -> None:
        line = self._line
        request = checked(_Request, event.response, "response")
        if line.settings.type == "transcription":
            raise RequestError("A transcription session has no responses.", "type")
        changes = {name: value for name, value in event.response.items() if value is not None}
        kept = {name: value for name, value in changes.items() if name not in _SET_BY_SESSION_ONLY}
        settings = line.settings.updated(line.served, kept, "response")
        items = (
            None
            if request.input is None
            else [await self._input(*each) for each in enumerate(request.input)]
        )
        self._replies.create(settings, items, request.conversation == "auto", request.metadata)

    async def _input(self, index: int, fields: dict[str, Any]) -> Item:
        if fields.get("type") == "item_reference":
            return self._line.conversation.find(str(fields.get("id")), "reference")
        return await read_item(self._line, fields, f"response.input.{index}", self._media_hosts)

    async def _cancel(self, event: _Cancel) -> None:
        self._replies.cancel(event.response_id)


def _options(request: Event) -> dict[str, Any]:
    options = request.fields.get("response")
    return options if isinstance(options, dict) else {}


def _reads_media(event: Event) -> bool:
    if event.type == "response.create" and isinstance(items := _options(event).get("input"), list):
        return any(map(has_media, items[:_MAX_INPUT_ITEMS]))
    return event.type == "conversation.item.create" and has_media(event.fields.get("item"))


def _request_cancelled_by(event: Event, earlier: list[Event]) -> Event | None:
    """A cancel with no id is for the conversation's response, which may have been asked for and not
    yet begun.
    """
    if event.type != "response.cancel" or event.fields.get("response_id"):
        return None
    requests = (each for each in earlier if each.type == "response.create")
    return next((each for each in requests if _options(each).get("conversation") != "none"), None)
