"""The application: its routes, its key and its error bodies."""

import hmac

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from ..errors import RequestError, StreamflowError
from ..partitions.supervisor import Supervisor
from . import chat, speech, stream
from .http import error_response


def create_app(supervisor: Supervisor, api_key: str | None = None) -> ASGIApp:
    app = FastAPI(title="streamflow", openapi_url=None)
    app.state.supervisor = supervisor
    app.state.transcripts = chat.Transcripts()
    app.include_router(chat.router)
    app.include_router(speech.router)
    app.include_router(stream.router)

    @app.get("/health")
    async def health() -> JSONResponse:
        status = "ready" if supervisor.ready else "failed" if supervisor.failure else "starting"
        topology = supervisor.topology
        body = {"status": status, "model": topology.model_name, "tasks": topology.tasks, "workers": supervisor.health()}
        if supervisor.failure:
            body["error"] = str(supervisor.failure)
        return JSONResponse(body, 200 if supervisor.ready else 503)

    @app.exception_handler(StreamflowError)
    async def refused(request: Request, error: StreamflowError) -> JSONResponse:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def misrouted(request: Request, error: HTTPException) -> JSONResponse:
        return error_response(RequestError(f"{request.method} {request.url.path}: {error.detail}."), error.status_code)

    return _guarded(app, api_key) if api_key else app


def _guarded(app: ASGIApp, api_key: str) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and scope["path"] != "/health":
            scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(key.encode("latin-1"), api_key.encode()):
                if scope["type"] == "websocket":
                    return await send({"type": "websocket.close"})
                refusal = error_response(RequestError("The API key is missing or wrong."), 401)
                return await refusal(scope, receive, send)
        await app(scope, receive, send)

    return guard
