"""Fetching the media that messages refer to, from the hosts that the operator has allowed."""

import asyncio
import contextlib
import http.client
import ipaddress
import itertools
import socket
import ssl
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urljoin, urlsplit

from ..errors import RequestError
from ..model.messages import MAX_PARTS, MEDIA_OF_TYPE
from ..model.validation import as_name

_MAX_BYTES = 64 << 20
_MAX_URLS = 32
_MAX_REDIRECTS = 3
_SECONDS = 20
_MAX_URL_LENGTH = 1 << 16


@contextlib.contextmanager
def _cut_off_in_time(connection: socket.socket) -> Iterator[socket.socket]:
    """A socket's own timeout never ends a trickle.

    To its reader a cut looks like the body's end, or any fault.
    """
    due = time.monotonic() + _SECONDS
    with connection.dup() as handle:
        timer = threading.Timer(_SECONDS, handle.shutdown, [socket.SHUT_RDWR])
        timer.start()
        try:
            yield handle
        finally:
            timer.cancel()
            timer.join()
            if time.monotonic() >= due:
                raise ValueError(f"it took more than {_SECONDS} seconds")


def _parts(messages: Any) -> Iterator[tuple[int, int, Any]]:
    """Each with the index of its message, and its own."""
    for index, message in enumerate(messages[:MAX_PARTS] if isinstance(messages, list) else ()):
        content = message.get("content") if isinstance(message, dict) else None
        for place, part in enumerate(content if isinstance(content, list) else ()):
            yield index, place, part


class MediaFetcher:
    """For one request. A host that is named may have any address; `*` admits only public ones."""

    def __init__(self, hosts: Sequence[str]) -> None:
        self._hosts = [host.lower() for host in hosts]
        self._bytes = 0
        self._urls = 0
        self._cancelled = False
        self._socket: socket.socket | None = None

    async def fill_in(self, name: str, messages: Any) -> None:
        """Puts bytes in place of http and https URLs.

        Whatever is malformed is left for the task to refuse.
        """
        for index, place, part in itertools.islice(_parts(messages), MAX_PARTS):
            if isinstance(part, dict) and (key := as_name(part.get("type"))) in MEDIA_OF_TYPE:
                holder, key = (part[key], "url") if isinstance(part.get(key), dict) else (part, key)
                if key in holder:
                    holder[key] = await self.resolve(
                        holder[key], f"{name}[{index}].content[{place}]"
                    )

    async def resolve(self, url: Any, where: str) -> Any:
        """Anything but an http or https URL is returned as it is."""
        if not (isinstance(url, str) and url[:8].lower().startswith(("http://", "https://"))):
            return url
        self._urls += 1
        try:
            if not self._hosts:
                raise ValueError(
                    "the server was started without --allow-media-host. Send a base64 data: "
                    "URL instead"
                )
            if self._urls > _MAX_URLS:
                raise ValueError(f"a request may have only {_MAX_URLS} of them")
            if len(url) > _MAX_URL_LENGTH:
                raise ValueError(f"it is longer than the limit of {_MAX_URL_LENGTH:,} characters")
            return await self._download_on_a_thread(url)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise RequestError(f"{where}: The URL was not fetched: {error}.", where) from None

    async def _download_on_a_thread(self, url: str) -> bytes:
        # A thread of its own: in the shared pool, a few slow hosts would hold up every request's
        # input.
        thread = ThreadPoolExecutor(1, "download")
        try:
            return await asyncio.get_running_loop().run_in_executor(thread, self._download, url)
        except asyncio.CancelledError:
            self._cancelled = True
            if self._socket:
                with contextlib.suppress(OSError):  # it has been closed
                    self._socket.shutdown(socket.SHUT_RDWR)
            raise
        finally:
            thread.shutdown(wait=False)

    def _download(self, url: str) -> bytes:
        for _ in range(_MAX_REDIRECTS + 1):
            body, location = self._get(url)
            if location is None:
                return body
            url = urljoin(url, location)
        raise ValueError(f"it redirects more than {_MAX_REDIRECTS} times")

    def _get(self, url: str) -> tuple[bytes, str | None]:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("only http and https URLs are")
        port = parts.port or (443 if parts.scheme == "https" else 80)
        connection = http.client.HTTPConnection(parts.hostname, port)
        # Connecting to the address that was checked, and not to the name, leaves no second look-up
        # to differ.
        plain = socket.create_connection((self._address_of(parts.hostname, port), port), _SECONDS)
        with plain, contextlib.closing(connection), _cut_off_in_time(plain) as self._socket:
            if self._cancelled:
                raise ValueError("the request was cancelled")
            connection.sock = plain
            if parts.scheme == "https":
                connection.sock = ssl.create_default_context().wrap_socket(
                    plain, server_hostname=parts.hostname
                )
            headers = {"Host": parts.netloc.rpartition("@")[2], "User-Agent": "streamflow"}
            connection.request(
                "GET", f"{parts.path or '/'}?{parts.query}".removesuffix("?"), headers=headers
            )
            with connection.getresponse() as response:
                if response.status in (301, 302, 303, 307, 308):
                    return b"", response.getheader("location", "")
                return self._read(response), None

    def _read(self, response: http.client.HTTPResponse) -> bytes:
        if response.status != 200:
            raise ValueError(f"its server answered {response.status}")
        room = _MAX_BYTES - self._bytes
        if (response.length or 0) > room or len(body := response.read(room + 1)) > room:
            raise ValueError(f"a request's media are over the limit of {_MAX_BYTES >> 20} MiB")
        if response.length:
            raise ValueError("the transfer was cut short")
        self._bytes += len(body)
        return body

    def _address_of(self, host: str, port: int) -> str:
        if host not in self._hosts and "*" not in self._hosts:
            raise ValueError(f"the host {host!r:.100} is not among those of --allow-media-host")
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        addresses = [ipaddress.ip_address(each[4][0]) for each in found]
        addresses = [getattr(address, "ipv4_mapped", None) or address for address in addresses]
        if host not in self._hosts and not all(address.is_global for address in addresses):
            raise ValueError(
                f"the host {host!r:.100} is private, so --allow-media-host must name it"
            )
        return str(min(addresses, key=lambda address: address.version))
