"""openpi's WebSocket at /, for any model with a task `act` from `observation` to `actions`."""

import contextlib
import math
import time
from typing import Any

import msgpack
import numpy as np
from fastapi import APIRouter, Request, WebSocket, WebSocketDisconnect
from fastapi.responses import PlainTextResponse

from ..errors import RequestError, StreamflowError
from .http import error_response, shallow
from .served import Served

router = APIRouter()

_FAILED = 1011
_MOST_ELEMENTS = 4096


def _encode(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        raise TypeError(f"a {type(value).__name__} cannot be sent")
    return {b"__ndarray__": True, b"data": value.tobytes(), b"dtype": value.dtype.str, b"shape": value.shape}


def _decode(fields: dict[Any, Any]) -> Any:
    if b"__ndarray__" not in fields and b"__npgeneric__" not in fields:
        return fields
    if (dtype := np.dtype(str(fields[b"dtype"]))).kind not in "biufSU":
        raise ValueError(f"the dtype {dtype} is not supported")
    if b"__npgeneric__" in fields:
        return fields[b"data"]
    return np.frombuffer(fields[b"data"], dtype).reshape(fields[b"shape"])


def _read(frame: Any) -> Any:
    if frame.get("bytes") is None:
        raise RequestError("An observation is a binary frame of msgpack.")
    try:
        limits = {"max_array_len": _MOST_ELEMENTS, "max_map_len": _MOST_ELEMENTS}
        return shallow(msgpack.unpackb(frame["bytes"], object_hook=_decode, **limits))
    except (ValueError, KeyError, TypeError, OverflowError, SyntaxError) as error:
        raise RequestError(f"The observation is malformed: {error!r:.200}") from None


async def _answer(socket: WebSocket, served: Served) -> None:
    await socket.send_bytes(msgpack.packb(served.facts.get("policy_metadata", {})))
    previous = math.nan
    while (frame := await socket.receive())["type"] != "websocket.disconnect":
        started = time.monotonic()
        async with served.request("act", {}, {"observation": _read(frame)}) as session:
            reply = {name: value async for name, value in session}
        timing = {"infer_ms": (time.monotonic() - started) * 1000}
        whole = timing | ({} if math.isnan(previous) else {"prev_total_ms": previous})
        await socket.send_bytes(
            msgpack.packb(reply | {"policy_timing": timing, "server_timing": whole}, default=_encode)
        )
        previous = (time.monotonic() - started) * 1000


@router.websocket("/")
async def policy(socket: WebSocket) -> None:
    served: Served = socket.app.state.served
    try:
        served.task("act")
        served.supervisor.require_started()
    except StreamflowError as error:
        return await socket.send_denial_response(error_response(error))
    await socket.accept()
    with contextlib.suppress(WebSocketDisconnect, RuntimeError):  # sending to a client that has gone
        try:
            await _answer(socket, served)
        except StreamflowError as error:
            await socket.send_text(str(error).encode(errors="replace").decode())
            await socket.close(_FAILED)


@router.get("/healthz")
async def healthz(request: Request) -> PlainTextResponse:
    ready = request.app.state.served.supervisor.ready and not request.app.state.traffic.draining
    return PlainTextResponse("OK\n" if ready else "Not ready\n", 200 if ready else 503)
