"""What the HTTP routes share: reading a body, error replies, and streaming a session."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any

from fastapi import Request
from fastapi.responses import JSONResponse, Response
from pydantic import BeforeValidator
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ..errors import RequestError, StreamflowError, UnavailableError, error_to_json
from ..partitions.session import Session

_DEEPEST = 64

VoiceName = Annotated[str | None, BeforeValidator(lambda v: v.get("id", v) if isinstance(v, dict) else v)]
"""OpenAI's clients give a name, or an object with an id."""


def error_response(error: StreamflowError, status: int | None = None) -> JSONResponse:
    status = status or {RequestError: 400, UnavailableError: 503}.get(type(error), 500)
    return JSONResponse({"error": error_to_json(error)}, status)


def parse_object(text: str | bytes) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"Not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise RequestError(f"Expected a JSON object, not {type(value).__name__}.")
    level: list[Any] = [value]
    for _ in range(_DEEPEST):  # what reads it later is recursive
        parts = (part for inner in level for part in (inner.values() if isinstance(inner, dict) else inner))
        level = [part for part in parts if isinstance(part, dict | list)]
    if level:
        raise RequestError(f"The JSON is nested more than {_DEEPEST} deep.")
    return value


async def read_object(request: Request, max_bytes: int) -> dict[str, Any]:
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > max_bytes:
                raise RequestError(f"The body is over the limit of {max_bytes >> 20} MiB.")
    except ClientDisconnect:
        raise RequestError("The body was cut short.") from None
    return parse_object(bytes(body))


class SessionResponse(Response):
    """Streams `body`, which reads a session, and cancels that session when the client goes.

    The status waits for the first piece, so an error before then is an ordinary error reply. After it, an error
    aborts the transfer, and the body cannot be mistaken for complete.
    """

    def __init__(
        self,
        session: Session,
        body: AsyncIterator[bytes],
        media_type: str,
        reword: Callable[[StreamflowError], StreamflowError] = lambda error: error,
    ) -> None:
        super().__init__()
        self.raw_headers = [(b"content-type", media_type.encode())]
        self._session, self._pieces, self._reword = session, body, reword

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def cancel_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self._session.cancel()

        watcher = asyncio.create_task(cancel_on_disconnect())
        started = False
        try:
            piece = await anext(self._pieces, b"")
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            started = True
            while piece:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                piece = await anext(self._pieces, b"")
            await send({"type": "http.response.body"})
        except StreamflowError as error:
            if not started:  # otherwise, returning with the body unfinished makes the server drop the connection
                await error_response(self._reword(error))(scope, receive, send)
        finally:
            watcher.cancel()
            self._session.cancel()
