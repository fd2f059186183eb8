"""The WebSocket /v1/realtime, and the short-lived keys with which a browser opens it."""

from typing import Any, Literal

from fastapi import APIRouter, Request, WebSocket
from pydantic import BaseModel, Field

from ....errors import RequestError, StreamflowError
from ...http import error_response, read_object
from ...served import Served, new_id
from .connection import Connection
from .line import Line
from .settings import Settings, checked

router = APIRouter()

_MAX_BODY_BYTES = 1 << 20


class _Expiry(BaseModel):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(600, ge=10, le=7200)


class _SecretRequest(BaseModel):
    expires_after: _Expiry = _Expiry()
    session: dict[str, Any] = {}


@router.post("/v1/realtime/client_secrets")
async def client_secrets(request: Request) -> dict[str, Any]:
    body = checked(_SecretRequest, await read_object(request, _MAX_BODY_BYTES))
    served: Served = request.app.state.served
    settings = Settings.initial(served, served.name, transcribing=False).updated(
        served, body.session
    )
    secret, expires_at = request.app.state.secrets.grant(body.expires_after.seconds, body.session)
    return {"value": secret, "expires_at": expires_at, "session": settings.to_json(new_id("sess"))}


@router.websocket("/v1/realtime")
async def realtime(socket: WebSocket) -> None:
    served: Served = socket.app.state.served
    query = socket.query_params
    offered = socket.scope.get("subprotocols", ())
    try:
        if (
            "realtime=v1" in socket.headers.get("openai-beta", "")
            or "openai-beta.realtime-v1" in offered
        ):
            raise RequestError(
                "This server speaks the GA protocol. Connect without the beta header."
            )
        settings = Settings.initial(
            served, query.get("model", served.name), query.get("intent") == "transcription"
        )
        settings = settings.updated(
            served, socket.app.state.secrets.settings_for(socket.scope) or {}
        )
    except StreamflowError as error:
        return await socket.send_denial_response(error_response(error))
    await socket.accept("realtime" if "realtime" in offered else None)
    with socket.app.state.traffic.under_way():
        await Connection(
            socket, Line(served, settings, timeline=query.get("timeline") == "true")
        ).serve()
