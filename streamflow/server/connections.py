"""HTTP and WebSocket connections that end when their peer is gone.

They extend uvicorn's, which wait for ever for headers, and whose ping drops slow readers.
"""

import asyncio
import math
import socket
import time
from collections.abc import Callable, Iterable
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Frame
from websockets.protocol import State

from .fragments import Fragmenter

_CHECK_SECONDS = 5.0
_HEADER_SECONDS = 20.0
_PING_AFTER_SECONDS = 10.0
_SILENT_SECONDS = 40.0
_PING_AFTER_SECONDS_WHEN_FULL = 0.5
_PONG_SECONDS_WHEN_FULL = 2.0
_STUCK_SECONDS = 120.0
"""How long a peer may leave unread what it has been sent."""
_MIN_AUDIO_BYTES_PER_SECOND = 8000
_BYTES_BETWEEN_PINGS = 1 << 16
_MAX_UNSENT_BYTES = 1 << 14
# All the frames or chunks of one read are parsed before anything else runs.
_BYTES_PER_READ = 1 << 15


def set_tcp_timeouts(server_socket: socket.socket) -> None:
    """Has the kernel end a connection whose host has vanished, or that takes no more of a reply."""
    server_socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {
        "TCP_KEEPIDLE": 20,
        "TCP_KEEPINTVL": 10,
        "TCP_USER_TIMEOUT": int(_STUCK_SECONDS * 1000),
    }
    for name, value in options.items():
        if hasattr(socket, name):  # Linux has them all
            server_socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def limit_unsent_bytes(server_socket: socket.socket) -> None:
    """Keeps the kernel from buffering minutes of speech for a client that has stopped reading."""
    if hasattr(socket, "TCP_NOTSENT_LOWAT"):
        server_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MAX_UNSENT_BYTES)


def _watch(
    protocol: asyncio.Protocol, transport: asyncio.Transport, check: Callable[[], None]
) -> None:
    """Calls `check` now and then, for as long as the protocol has the connection."""

    def tick() -> None:
        if not transport.is_closing() and transport.get_protocol() is protocol:
            check()
            _watch(protocol, transport, check)

    asyncio.get_running_loop().call_later(_CHECK_SECONDS, tick)


class HttpConnection(H11Protocol):
    """A connection that is closed if a request's headers take too long to come.

    `http.read_body` times the body.
    """

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.max_size = _BYTES_PER_READ
        transport.set_write_buffer_limits(_MAX_UNSENT_BYTES)
        self._idle_since = time.monotonic()
        _watch(self, transport, self._check)

    def on_response_complete(self) -> None:
        self._idle_since = time.monotonic()
        super().on_response_complete()

    def _check(self) -> None:
        idle = self.cycle is None or self.cycle.response_complete
        if idle and time.monotonic() - self._idle_since > _HEADER_SECONDS:
            self.transport.close()


class WebSocketConnection(WebSocketsSansIOProtocol):
    """A connection that is dropped if nothing at all comes from its peer, not even a pong.

    A client that reads at playback speed sees a ping only after the audio before it. So pings are
    spread through the data, and the time that the data may take to play is added to the wait.
    """

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._last_seen_at = time.monotonic()
        self._playback_ends_at = self._last_seen_at
        self._pinged_at = -math.inf
        """When the first ping since the peer was last seen went out."""
        self._bytes_since_ping = 0
        self._fragmenter = Fragmenter(self.config.ws_max_size)
        self._message = bytearray()
        _watch(self, transport, self._check)

    def data_received(self, data: bytes) -> None:
        self._last_seen_at = time.monotonic()
        if self.handshake_initiated:
            data = self._fragmenter.feed(data)
        super().data_received(data)

    def resume_writing(self) -> None:
        self._last_seen_at = time.monotonic()
        super().resume_writing()

    def handle_cont(self, event: Frame) -> None:
        """Passes every message to the route as a bytearray, whether it is text or binary.

        The route can then decode it in slices, and answer one that is not UTF-8.
        """
        self._message += event.data
        if event.fin:
            self.frames = [self._message]  # type: ignore[list-item]
            self.curr_msg_data_type = "bytes"
            self._message = bytearray()
            self.send_receive_event_to_app()

    handle_text = handle_bytes = handle_cont

    async def send(self, message: Any) -> None:
        await super().send(message)
        size = len(message.get("text") or message.get("bytes") or "")
        playback_seconds = size / _MIN_AUDIO_BYTES_PER_SECOND
        self._playback_ends_at = max(self._playback_ends_at, time.monotonic()) + playback_seconds
        self._bytes_since_ping += size
        if self._bytes_since_ping >= _BYTES_BETWEEN_PINGS or message["type"] == "websocket.accept":
            self._ping()

    def probe(self) -> float:
        """Returns for how long a pong has been overdue. If none is awaited, it sends a ping."""
        now = time.monotonic()
        self._excuse_if_not_reading(now)
        if self._pinged_at > self._last_seen_at:
            return now - max(self._pinged_at, self._playback_ends_at)
        if now - self._last_seen_at > _PING_AFTER_SECONDS_WHEN_FULL:
            self._ping()
        return 0

    def _excuse_if_not_reading(self, now: float) -> None:
        """While the route is busy with an earlier message, a pong would go unseen."""
        if not self.transport.is_reading() and not self.transport.get_write_buffer_size():
            self._last_seen_at = now

    def _check(self) -> None:
        now = time.monotonic()
        self._excuse_if_not_reading(now)
        playing = max(self._playback_ends_at - self._last_seen_at, 0)
        silence = now - self._last_seen_at
        if silence > min(_SILENT_SECONDS + playing, _STUCK_SECONDS):
            self.transport.abort()
        elif silence > _PING_AFTER_SECONDS:
            self._ping()

    def _ping(self) -> None:
        self._bytes_since_ping = 0
        if self.conn.state is State.OPEN and not self.transport.is_closing():
            self.conn.send_ping(b"")
            self.transport.write(b"".join(self.conn.data_to_send()))
            if self._pinged_at <= self._last_seen_at:
                self._pinged_at = time.monotonic()


def drop_one_dead_peer(connections: Iterable[object]) -> bool:
    """Makes room on a full server, ahead of the usual timeout. False if none seems dead yet."""
    overdue = {
        connection: connection.probe()
        for connection in connections
        if isinstance(connection, WebSocketConnection) and not connection.transport.is_closing()
    }
    worst = max(overdue, key=overdue.__getitem__, default=None)
    if worst is None or overdue[worst] < _PONG_SECONDS_WHEN_FULL:
        return False
    worst.transport.abort()
    return True
