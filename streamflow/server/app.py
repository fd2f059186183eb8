"""The application: its routes, its guard and its error bodies."""

import time
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import FileResponse, JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from ..errors import RequestError, StreamflowError
from ..partitions.supervisor import Supervisor
from . import openpi, stream
from .access import Access, ClientSecrets, Guard, Traffic
from .http import error_response
from .openai import chat, images, speech, transcriptions
from .openai.chat_reply import SpokenReplies
from .openai.realtime import routes as realtime
from .openai.uploads import UploadTurns
from .served import Served

_PAGE = Path(__file__).parent / "page"
_PAGE_FILES = {"/": _PAGE / "index.html"} | {f"/page/{file.name}": file for file in _PAGE.iterdir()}
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def create_app(supervisor: Supervisor, access: Access, traffic: Traffic) -> ASGIApp:
    app = FastAPI(title="streamflow", openapi_url=None)
    state = app.state
    started = int(time.time())
    state.served = served = Served(supervisor)
    state.access = access
    state.secrets = ClientSecrets()
    state.spoken_replies = SpokenReplies()
    state.traffic = traffic
    state.upload_turns = UploadTurns(served)
    for routes in (chat, speech, transcriptions, images, realtime, stream, openpi):
        app.include_router(routes.router)

    async def page(request: Request) -> FileResponse:
        return FileResponse(_PAGE_FILES[request.scope["path"]], headers=_PAGE_HEADERS)

    for path in _PAGE_FILES:
        app.add_route(path, page)

    @app.get("/health")
    async def health() -> JSONResponse:
        outage = supervisor.outage
        status = (
            "draining"
            if traffic.draining
            else "restarting"
            if outage
            else "ready"
            if supervisor.ready
            else "starting"
        )
        body = {
            "status": status,
            "model": served.name,
            "tasks": list(served.tasks),
            "workers": supervisor.health(),
        }
        return JSONResponse(
            body | ({"error": str(outage)} if outage else {}), 200 if status == "ready" else 503
        )

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(
            generate_latest(supervisor.metrics.registry), media_type=CONTENT_TYPE_LATEST
        )

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [await model(served.name)]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        abilities = {
            "tasks": list(served.tasks),
            "voices": list(served.facts.get("voices", ())),
            "calls_tools": bool(served.facts.get("calls_tools")),
            "longest_image_edge": served.facts.get("longest_image_edge"),
            "partitions": list(dict.fromkeys(served.partition_of.values())),
        }
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "streamflow",
            **abilities,
        }

    @app.exception_handler(StreamflowError)
    async def refused(request: Request, error: StreamflowError) -> JSONResponse:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def misrouted(request: Request, error: HTTPException) -> JSONResponse:
        return error_response(
            RequestError(f"{request.method} {request.url.path}: {error.detail}."), error.status_code
        )

    guarded = Guard(app, ["/health", "/healthz", *_PAGE_FILES])
    if not access.origins:
        return guarded
    return CORSMiddleware(
        guarded, access.origins, ["*"], ["*"], expose_headers=["x-request-id", "retry-after"]
    )
