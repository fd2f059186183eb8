"""Serving a topology until told to stop."""

import asyncio
import contextlib
import signal
import socket
from collections.abc import Callable, Iterator

import uvicorn

from ..api.wire import MAX_MESSAGE_BYTES
from ..errors import StreamflowError
from ..partitions.supervisor import Supervisor
from .app import create_app

_SHUTDOWN_SECONDS = 1


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `serve` takes them, so that the workers stop before open connections are waited for


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise StreamflowError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Try another --port or --host."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # inherited by connections; small frames go at once
    return listener


async def serve(
    supervisor: Supervisor, listener: socket.socket, api_key: str | None, ready: Callable[[], None]
) -> None:
    """/health answers while the workers load. Returns on SIGINT or SIGTERM, and raises if start-up fails."""
    config = uvicorn.Config(
        create_app(supervisor, api_key),
        log_level="warning",
        lifespan="off",
        ws_max_size=MAX_MESSAGE_BYTES,
        ws_per_message_deflate=False,
        ws_ping_timeout=None,  # a client that reads at playback speed answers pings late
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    server = _Server(config)

    async def run() -> None:
        await supervisor.start()
        ready()
        await asyncio.Event().wait()

    serving, running = asyncio.create_task(server.serve([listener])), asyncio.create_task(run())
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, running.cancel)
    try:
        with contextlib.suppress(asyncio.CancelledError):
            await running
    finally:
        supervisor.stop()
        server.should_exit = True
        await serving
