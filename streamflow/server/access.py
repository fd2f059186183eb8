"""Who may come in: the key, short-lived keys for browsers, origins, and the limit on
connections.
"""

import contextlib
import hmac
import ipaddress
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope, Send

from ..errors import BUSY, RequestError, StreamflowError, UnavailableError
from ..partitions.frontend.session import request_id
from .http import error_response
from .served import new_id

_KEY_SUBPROTOCOL = "openai-insecure-api-key."
_MAX_SECRETS = 1024


@dataclass(frozen=True)
class Access:
    """What the operator allows."""

    api_key: str | None = None
    origins: Sequence[str] = ()
    media_hosts: Sequence[str] = ()
    max_connections: int = 256

    def __post_init__(self) -> None:
        for origin in self.origins:
            if origin != "*" and (not (parts := urlsplit(origin)).netloc or parts.path):
                raise StreamflowError(
                    f"An origin is * or looks like https://example.com:8443, unlike {origin!r}."
                )


class ClientSecrets:
    """Each opens Realtime sessions with given settings, and nothing else, until it expires."""

    def __init__(self) -> None:
        self._granted: dict[str, tuple[int, dict[str, Any]]] = {}

    def grant(self, seconds: int, settings: dict[str, Any]) -> tuple[str, int]:
        self._granted = {
            secret: grant for secret, grant in self._granted.items() if grant[0] > time.time()
        }
        if len(self._granted) >= _MAX_SECRETS:
            raise UnavailableError(
                f"The limit of {_MAX_SECRETS} unexpired client secrets has been reached."
            )
        secret = new_id("ek")
        expires_at = int(time.time()) + seconds
        self._granted[secret] = expires_at, settings
        return secret, expires_at

    def settings_for(self, scope: Scope) -> dict[str, Any] | None:
        expires_at, settings = self._granted.get(_key_of(scope), (0, {}))
        return settings if expires_at > time.time() and scope["path"] == "/v1/realtime" else None


@dataclass
class Traffic:
    draining: bool = False
    connections: int = 0
    """HTTP requests that are being answered, and open WebSockets."""
    unfinished: int = 0
    """What a drain waits for: requests, and sessions such as a call, which last between their
    requests.
    """

    @contextlib.contextmanager
    def under_way(self) -> Iterator[None]:
        self.unfinished += 1
        try:
            yield
        finally:
            self.unfinished -= 1


class Guard:
    def __init__(self, app: FastAPI, public_paths: Sequence[str]) -> None:
        self._app = app
        self._public_paths = public_paths
        self._access: Access = app.state.access
        self._secrets: ClientSecrets = app.state.secrets
        self._traffic: Traffic = app.state.traffic

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id.set(label := new_id("req"))

        async def send_with_id(message: Message) -> None:
            if message["type"] in ("http.response.start", "websocket.accept"):
                message["headers"] = [
                    *(message.get("headers") or ()),
                    (b"x-request-id", label.encode()),
                ]
            await send(message)

        if scope["type"] == "http" and scope["path"] in self._public_paths:
            return await self._app(scope, receive, send_with_id)
        if refusal := self._refusal(scope):
            return await error_response(*refusal)(scope, receive, send_with_id)
        self._traffic.connections += 1
        try:
            with self._traffic.under_way() if scope["type"] == "http" else contextlib.nullcontext():
                await self._app(scope, receive, send_with_id)
        finally:
            self._traffic.connections -= 1

    def _refusal(self, scope: Scope) -> tuple[StreamflowError, int] | None:
        access = self._access
        origin = Headers(scope=scope).get("origin")
        if origin and not ({origin, "*"} & set(access.origins) or self._is_own(origin, scope)):
            advice = "Start the server with --allow-origin to let its pages in."
            return RequestError(
                f"The origin {origin!r:.200} is not allowed. {advice}", code="origin_not_allowed"
            ), 403
        keyed = not access.api_key or hmac.compare_digest(
            _key_of(scope).encode("latin-1"), access.api_key.encode()
        )
        if not keyed and self._secrets.settings_for(scope) is None:
            return RequestError("The API key is missing or wrong.", code="invalid_api_key"), 401
        if scope["path"] == "/metrics":  # most wanted when nothing else gets in
            return None
        if self._traffic.draining:
            return UnavailableError("The server is shutting down."), 503
        if self._traffic.connections >= access.max_connections:
            self._app.state.served.supervisor.metrics.refusals.labels("connections").inc()
            message = f"The server is at its limit of {access.max_connections} connections."
            return UnavailableError(message, code=BUSY), 429
        return None

    def _is_own(self, origin: str, scope: Scope) -> bool:
        host = Headers(scope=scope).get("host", "")
        if origin.partition("://")[2].lower() != host.lower():
            return False
        # Any site can point its own name at this machine, and its pages would then pass for ours.
        reached = _address(scope["server"][0])
        name = host if host.endswith("]") else host.rsplit(":", 1)[0]
        private = reached is not None and reached.is_loopback and not self._access.api_key
        return not private or name == "localhost" or _address(name.strip("[]")) is not None


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _key_of(scope: Scope) -> str:
    """A browser cannot set a WebSocket's headers, so it offers the key as a subprotocol."""
    scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
    offered = (each for each in scope.get("subprotocols", ()) if each.startswith(_KEY_SUBPROTOCOL))
    return (
        key
        if scheme.lower() in ("bearer", "api-key")
        else next(offered, "").removeprefix(_KEY_SUBPROTOCOL)
    )
