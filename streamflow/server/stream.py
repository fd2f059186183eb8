"""The native WebSocket, /v1/stream: any task of any model, with several requests on one connection."""

import asyncio
import contextlib
from typing import Any

from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from pydantic import BaseModel, Field, StrictInt, StrictStr

from ..api import wire
from ..errors import BUSY, RequestError, StreamflowError, UnavailableError, error_to_json, suggest
from ..model import MessagesKind, Task
from ..model.validation import validate_request
from ..partitions.session import Session
from .http import parse_object
from .media_urls import MediaFetcher
from .served import Served

router = APIRouter()

RequestId = str | int | None
_MOST_REQUESTS = 256


class _Message(BaseModel, extra="forbid"):
    type: str
    id: StrictStr | StrictInt | None = None


class _Start(_Message):
    task: str
    params: dict[str, Any] = Field(default_factory=dict)
    inputs: dict[str, Any] = Field(default_factory=dict)
    streaming: list[str] = Field(default_factory=list)


class _End(_Message):
    name: str


class _Input(_End):
    value: Any


_MESSAGES: dict[str, type[_Message]] = {"start": _Start, "input": _Input, "end": _End, "cancel": _Message}


class _Connection:
    def __init__(self, socket: WebSocket) -> None:
        self._socket = socket
        self._served: Served = socket.app.state.served
        self._sessions: dict[RequestId, Session] = {}
        self._cancelled: set[RequestId] = set()
        self._senders: set[asyncio.Task[None]] = set()

    async def serve(self) -> None:
        try:
            while (frame := await self._socket.receive())["type"] != "websocket.disconnect":
                await self._dispatch(frame.get("text") or frame.get("bytes") or "")
        finally:
            for session in self._sessions.values():
                session.cancel()
            for sender in self._senders:
                sender.cancel()

    async def _dispatch(self, text: str | bytes) -> None:
        request_id = None
        try:
            fields = parse_object(text)
            request_id = fields["id"] if isinstance(fields.get("id"), str | int) else None
            if (kind := str(fields.get("type"))) not in _MESSAGES:
                raise RequestError(f"There is no message type {kind!r:.80}. {suggest(kind, _MESSAGES)}", "type")
            await self._apply(validate_request(_MESSAGES[kind], fields))
        except StreamflowError as error:
            # An error is always a request's last message, so one that names a live request must end it.
            if request_id in self._sessions:
                self._sessions[request_id].cancel(error)
            else:
                await self._send(request_id, "error", error=error_to_json(error))

    async def _apply(self, message: _Message) -> None:
        session = self._sessions.get(message.id)
        if isinstance(message, _Start):
            if session:
                raise RequestError("A request with this id is in flight already.", "id")
            if len(self._sessions) >= _MOST_REQUESTS:
                raise UnavailableError(f"A connection may have {_MOST_REQUESTS} requests in flight.", code=BUSY)
            task = self._served.tasks.get(message.task)
            inputs = {name: await self._decoded(task, name, value) for name, value in message.inputs.items()}
            session = await self._served.supervisor.open(message.task, message.params, inputs, message.streaming)
            self._sessions[message.id] = session
            sender = asyncio.create_task(self._send_outputs(message.id, session))
            self._senders.add(sender)
            sender.add_done_callback(self._senders.discard)
        elif session is None:
            pass  # the client may not have seen the request end yet
        elif isinstance(message, _Input):
            await session.send(message.name, await self._decoded(session.task, message.name, message.value))
        elif isinstance(message, _End):
            await session.end_input(message.name)
        else:
            self._cancelled.add(message.id)
            session.cancel()

    async def _decoded(self, task: Task | None, name: str, value: Any) -> Any:
        value = wire.decode_value(value)
        if task and isinstance(task.inputs.get(name), MessagesKind):
            await MediaFetcher(self._socket.app.state.access.media_hosts).fill_in(name, value)
        return value

    async def _send_outputs(self, request_id: RequestId, session: Session) -> None:
        ending: dict[str, Any] = {}
        try:
            async for name, value in session:
                await self._send(request_id, "output", name=name, value=value)
        except StreamflowError as error:
            session.cancel()
            ending = {"error": error_to_json(error)}
        kind = "error" if ending else "cancelled" if request_id in self._cancelled else "done"
        del self._sessions[request_id]
        self._cancelled.discard(request_id)
        await self._send(request_id, kind, **ending)

    async def _send(self, request_id: RequestId, kind: str, **fields: Any) -> None:
        text = wire.dumps({"type": kind, "id": request_id, **fields})
        with contextlib.suppress(WebSocketDisconnect, RuntimeError):  # `serve` is about to see the disconnect
            await self._socket.send_text(text)


@router.websocket("/v1/stream")
async def stream(socket: WebSocket) -> None:
    await socket.accept()
    await _Connection(socket).serve()
