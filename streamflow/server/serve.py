"""Serving a topology until told to stop."""

import asyncio
import contextlib
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

import uvicorn

from ..client.wire import MAX_MESSAGE_BYTES
from ..errors import StreamflowError
from ..media import vad
from ..partitions.supervisor import Supervisor
from .access import Access, Traffic
from .app import create_app
from .connections import HttpConnection, WebSocketConnection, limit_unsent_bytes, set_tcp_timeouts

_SHUTDOWN_SECONDS = 1
_POLL_SECONDS = 0.05
_QUIET_POLLS = 4
_GIL_TURN_SECONDS = 0.001

Drain = Callable[[float], Awaitable[None]]
"""Refuses new connections, and waits up to so many seconds for the requests and calls in flight."""


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        # The command takes them, so that the workers stop before open connections are waited for.
        yield


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise StreamflowError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Try another --port or --host."
        ) from None
    # Inherited by connections; small frames go at once.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    set_tcp_timeouts(listener)
    limit_unsent_bytes(listener)
    return listener


@contextlib.asynccontextmanager
async def serving(
    supervisor: Supervisor, listener: socket.socket, access: Access
) -> AsyncIterator[Drain]:
    """/health answers while the workers load.

    The block is entered once they are warm, and raises if they fail.
    """
    traffic = Traffic()
    # While a thread checks a large input, the loop waits this long for the GIL after each of its
    # system calls.
    sys.setswitchinterval(_GIL_TURN_SECONDS)

    async def drain(seconds: float) -> None:
        traffic.draining = True
        quiet = 0
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                # A client may follow one request on /v1/stream with another.
                while quiet < _QUIET_POLLS:
                    await asyncio.sleep(_POLL_SECONDS)
                    quiet = quiet + 1 if supervisor.idle and not traffic.unfinished else 0

    config = uvicorn.Config(
        create_app(supervisor, access, traffic),
        log_level="warning",
        lifespan="off",
        http=HttpConnection,
        ws=WebSocketConnection,
        ws_max_size=MAX_MESSAGE_BYTES,
        ws_per_message_deflate=False,
        ws_ping_interval=None,  # the connection sends its own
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
