"""Serving a topology until told to stop."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

import uvicorn

from ..api.wire import MAX_MESSAGE_BYTES
from ..errors import StreamflowError
from ..partitions.supervisor import Supervisor
from . import vad
from .access import Access, Traffic
from .app import create_app

_SHUTDOWN_SECONDS = 1
_POLL_SECONDS, _QUIET_POLLS = 0.05, 4

Drain = Callable[[float], Awaitable[None]]
"""Refuses new connections, and waits up to so many seconds for the requests in flight."""


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the command takes them, so that the workers stop before open connections are waited for


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise StreamflowError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Try another --port or --host."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # inherited by connections; small frames go at once
    return listener


@contextlib.asynccontextmanager
async def serving(supervisor: Supervisor, listener: socket.socket, access: Access) -> AsyncIterator[Drain]:
    """/health answers while the workers load. The block is entered once they are warm, and raises if they fail."""
    traffic = Traffic()

    async def drain(seconds: float) -> None:
        traffic.draining, quiet = True, 0
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while quiet < _QUIET_POLLS:  # a WebSocket's turn is several requests, with a moment between them
                    await asyncio.sleep(_POLL_SECONDS)
                    quiet = quiet + 1 if supervisor.idle and not traffic.open["http"] else 0

    config = uvicorn.Config(
        create_app(supervisor, access, traffic),
        log_level="warning",
        lifespan="off",
        ws_max_size=MAX_MESSAGE_BYTES,
        ws_per_message_deflate=False,
        ws_ping_timeout=None,  # a client that reads at playback speed answers pings late
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    server = _Server(config)
    answering = asyncio.create_task(server.serve([listener]))
    try:
        vad.load_model()
        await supervisor.start()
        yield drain
    finally:
        supervisor.stop()
        server.should_exit = True
        await answering
