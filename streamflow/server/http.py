"""What the routes share: reading a body, refusing a field, error replies, and streaming a reply."""

import asyncio
import base64
import contextlib
import copy
import json
import time
from collections.abc import AsyncGenerator, Collection, Mapping
from typing import Annotated, Any

from fastapi import Request
from fastapi.responses import JSONResponse, Response
from pydantic import BeforeValidator
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ..encoding import decode_utf8
from ..errors import BUSY, RequestError, StreamflowError, UnavailableError, error_to_json
from .sliced_json import parse_object

_STALL_SECONDS = 30
_MIN_BYTES_PER_SECOND = 500
_MAX_FORM_FIELDS_BYTES = 4 << 20

Body = AsyncGenerator[bytes, None]
VoiceName = Annotated[
    str | None, BeforeValidator(lambda v: v.get("id", v) if isinstance(v, dict) else v)
]
"""OpenAI's clients give a name, or an object with an id."""


def error_response(error: StreamflowError, status: int | None = None) -> JSONResponse:
    status = status or (
        429
        if error.code == BUSY
        else {RequestError: 400, UnavailableError: 503}.get(type(error), 500)
    )
    fields = error_to_json(error)
    headers = {"retry-after": str(fields.get("retry_after", 1))} if status == 429 else None
    return _AsciiResponse({"error": fields}, status, headers)


class _AsciiResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return json.dumps(content).encode()  # a message may quote input that UTF-8 cannot hold


def refuse_unless_neutral(
    fields: Mapping[str, Any], neutral: Mapping[str, tuple[Any, ...]]
) -> None:
    """`neutral` has the fields that are not honoured, each with the values that ask for nothing."""
    for name, values in neutral.items():
        if fields.get(name) not in (None, *values):
            raise RequestError(f"`{name}` is not supported; leave it out.", name)


async def read_body(request: Request, max_bytes: int) -> Body:
    too_large = RequestError(f"The body is over the limit of {max_bytes >> 20} MiB.")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    pieces = request.stream()
    size = 0
    # Waiting uses up the allowance and bytes earn it back, so a trickle ends as a stall does.
    allowance: float = _STALL_SECONDS
    try:
        while True:
            asked = time.monotonic()
            async with asyncio.timeout(allowance):
                piece = await anext(pieces, b"")
            if not piece:
                return
            if (size := size + len(piece)) > max_bytes:
                raise too_large
            waited = time.monotonic() - asked
            allowance = min(allowance - waited + len(piece) / _MIN_BYTES_PER_SECOND, _STALL_SECONDS)
            yield piece
    except (ClientDisconnect, TimeoutError):
        raise RequestError(
            f"The body was cut short, or stalled for {_STALL_SECONDS} seconds."
        ) from None


async def read_object(request: Request, max_bytes: int) -> dict[str, Any]:
    body = bytearray()
    async for piece in read_body(request, max_bytes):
        body += piece
    return await parse_object(body or b"{}", "The body")


class _FormParser(MultiPartParser):
    """Starlette would read a field that is not UTF-8 as Latin-1, and limits only each field's
    size.
    """

    _fields_bytes = 0

    def on_part_end(self) -> None:
        part = self._current_part
        if part.file is None:
            self._fields_bytes += len(part.data)
            if self._fields_bytes > _MAX_FORM_FIELDS_BYTES:
                raise RequestError(
                    f"The form's fields are over the limit of {_MAX_FORM_FIELDS_BYTES >> 20} MiB."
                )
            decode_utf8(f"The field {part.field_name!r:.80}", part.data)
        super().on_part_end()


def is_form(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith("multipart/form-data")


async def read_form(
    request: Request, max_bytes: int, lists: Collection[str], most_files: int
) -> dict[str, Any]:
    """`name[]` makes a list, as does a name in `lists`, and `name[key]` makes an object."""
    if not is_form(request):
        raise RequestError("The body must be multipart/form-data.")
    try:
        form = await _FormParser(
            request.headers, read_body(request, max_bytes), max_files=most_files
        ).parse()
    except (MultiPartException, ValueError) as error:
        raise RequestError(f"The form is malformed: {error}") from None
    fields: dict[str, Any] = {}
    for key, value in form.multi_items():
        name, bracket, inner = key.removesuffix("]").partition("[")
        if inner and not inner.isdigit():
            fields[name] = (fields[name] if isinstance(fields.get(name), dict) else {}) | {
                inner: value
            }
        elif bracket or name in lists:
            fields[name] = [*fields[name], value] if isinstance(fields.get(name), list) else [value]
        elif value != "":
            fields[name] = value
    return fields


def to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def sse_event(value: Mapping[str, Any]) -> bytes:
    return b"data: " + json.dumps(value).encode() + b"\n\n"


class StreamedResponse(Response):
    """Streams `body`, and closes it as soon as the client goes.

    The status waits for the first piece, so an error before then is an ordinary error reply, with
    its `param` as `renamed`. A later one is sent as an event, or else aborts the transfer: the body
    cannot be taken for complete.
    """

    def __init__(
        self, body: Body, media_type: str, renamed: Mapping[str, str] | None = None
    ) -> None:
        super().__init__()
        self.raw_headers = [(b"content-type", media_type.encode())]
        self._pieces = body
        self._renamed = renamed or {}
        self._has_events = media_type == "text/event-stream"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        tasks = [
            asyncio.create_task(self._send(scope, receive, send)),
            asyncio.create_task(disconnect()),
        ]
        try:
            for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                task.result()
        finally:
            for task in tasks:
                task.cancel()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False
        try:
            async with contextlib.aclosing(self._pieces):
                first = await anext(self._pieces, b"")
                await send(
                    {"type": "http.response.start", "status": 200, "headers": self.raw_headers}
                )
                started = True
                await send({"type": "http.response.body", "body": first, "more_body": True})
                async for piece in self._pieces:
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
            await send({"type": "http.response.body"})
        except StreamflowError as error:
            error = copy.copy(error)  # other requests may share the first
            error.param = self._renamed.get(error.param or "", error.param)
            if not started:
                await error_response(error)(scope, receive, send)
            elif self._has_events:
                event = sse_event({"type": "error", "error": error_to_json(error)})
                await send({"type": "http.response.body", "body": event})
            # Otherwise, returning with the body unfinished makes the server drop the connection.
