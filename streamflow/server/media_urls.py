"""Fetches the media that messages refer to, from the hosts that the operator has allowed."""

import asyncio
import contextlib
import functools
import io
import ipaddress
import itertools
import socket
import ssl
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urljoin, urlsplit

import httpx

from ..errors import RequestError
from ..model.messages import MAX_PARTS, MEDIA_OF_TYPE
from ..model.validation import as_name

_MAX_BYTES = 64 << 20
_MAX_URLS = 32
_MAX_REDIRECTS = 3
_TIMEOUT_SECONDS = 20
_MAX_URL_LENGTH = 1 << 16
_DEFAULT_PORTS = {"http": 80, "https": 443}
_REDIRECT_STATUSES = (301, 302, 303, 307, 308)


def _parts(messages: object) -> Iterator[tuple[int, int, object]]:
    """Yields each content part, after the index of its message and its own index."""
    if not isinstance(messages, list):
        return
    for message_index, message in enumerate(messages[:MAX_PARTS]):
        content = message.get("content") if isinstance(message, dict) else None
        if isinstance(content, list):
            for part_index, part in enumerate(content):
                yield message_index, part_index, part


@functools.cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()


def _new_transport() -> httpx.AsyncHTTPTransport:
    """Unlike a client, a transport follows no redirect, uses no proxy and keeps no cookie."""
    return httpx.AsyncHTTPTransport(verify=_tls_context())


class MediaFetcher:
    """Fetches the URLs of one request, and holds them to its limits on number and total size.

    A host that the operator has named may have any address. `*` admits only public addresses.
    Every redirect is checked in the same way as the first URL.
    """

    def __init__(self, hosts: Sequence[str]) -> None:
        self._hosts = [host.lower() for host in hosts]
        self._bytes = 0
        self._urls = 0

    async def fill_in(self, name: str, messages: object) -> None:
        """Replaces http and https URLs by their bytes. The task refuses whatever is malformed."""
        for message_index, part_index, part in itertools.islice(_parts(messages), MAX_PARTS):
            if not isinstance(part, dict):
                continue
            key = as_name(part.get("type"))
            if key not in MEDIA_OF_TYPE:
                continue
            holder = part
            if isinstance(part.get(key), dict):
                holder = part[key]
                key = "url"
            if key in holder:
                where = f"{name}[{message_index}].content[{part_index}]"
                holder[key] = await self.resolve(holder[key], where)

    async def resolve(self, url: Any, where: str) -> Any:
        """Returns the bytes at an http or https URL, and any other value as it is."""
        if not (isinstance(url, str) and url[:8].lower().startswith(("http://", "https://"))):
            return url
        self._urls += 1
        try:
            self._check_limits(url)
            return await self._download(url)
        except (OSError, ValueError, httpx.HTTPError, httpx.InvalidURL) as error:
            cause = str(error) or type(error).__name__
            raise RequestError(f"{where}: The URL was not fetched: {cause}.", where) from None

    def _check_limits(self, url: str) -> None:
        if not self._hosts:
            raise ValueError(
                "the server was started without --allow-media-host. Send a base64 data: URL instead"
            )
        if self._urls > _MAX_URLS:
            raise ValueError(f"a request may have only {_MAX_URLS} of them")
        if len(url) > _MAX_URL_LENGTH:
            raise ValueError(f"it is longer than the limit of {_MAX_URL_LENGTH:,} characters")

    async def _download(self, url: str) -> bytes:
        for _ in range(_MAX_REDIRECTS + 1):
            try:
                # httpx's own timeouts are for each read, so they would never end a trickle.
                async with asyncio.timeout(_TIMEOUT_SECONDS):
                    transport, request = await self._prepare(url)
                    async with transport:
                        response = await transport.handle_async_request(request)
                        async with contextlib.aclosing(response):
                            if response.status_code not in _REDIRECT_STATUSES:
                                return await self._read(response)
            except TimeoutError:
                raise ValueError(f"it took more than {_TIMEOUT_SECONDS} seconds") from None
            url = urljoin(url, response.headers.get("location", ""))
        raise ValueError(f"it redirects more than {_MAX_REDIRECTS} times")

    async def _prepare(self, url: str) -> tuple[httpx.AsyncHTTPTransport, httpx.Request]:
        """Does the steps that block: looking up the host, and loading certificates."""
        loop = asyncio.get_running_loop()
        # In the shared pool, a few slow look-ups would hold up every request's input.
        thread = ThreadPoolExecutor(1, "look-up")
        try:
            request = await loop.run_in_executor(thread, self._checked_request, url)
            transport = await loop.run_in_executor(thread, _new_transport)
        finally:
            thread.shutdown(wait=False)
        return transport, request

    def _checked_request(self, url: str) -> httpx.Request:
        """Makes a request to the checked address, so that no second look-up can give another.

        The host's name still goes in the Host header, and the certificate must be for that name.
        """
        parts = urlsplit(url)
        if parts.scheme not in _DEFAULT_PORTS or not parts.hostname:
            raise ValueError("only http and https URLs are")
        port = parts.port or _DEFAULT_PORTS[parts.scheme]
        address = self._checked_address(parts.hostname, port)

        original = httpx.URL(url)
        headers = {
            "Host": original.netloc.decode(),
            "User-Agent": "streamflow",
            "Accept-Encoding": "identity",
        }
        pinned = original.copy_with(host=address, port=port)
        extensions = {"sni_hostname": parts.hostname}
        return httpx.Request("GET", pinned, headers=headers, extensions=extensions)

    def _checked_address(self, host: str, port: int) -> str:
        is_named = host in self._hosts
        if not is_named and "*" not in self._hosts:
            raise ValueError(f"the host {host!r:.100} is not among those of --allow-media-host")
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        addresses = [ipaddress.ip_address(sockaddr[0]) for *_, sockaddr in found]
        addresses = [getattr(address, "ipv4_mapped", None) or address for address in addresses]
        if not is_named and not all(address.is_global for address in addresses):
            raise ValueError(
                f"the host {host!r:.100} is private, so --allow-media-host must name it"
            )
        return str(min(addresses, key=lambda address: address.version))

    async def _read(self, response: httpx.Response) -> bytes:
        if response.status_code != 200:
            raise ValueError(f"its server answered {response.status_code}")
        self._require_room(int(response.headers.get("content-length", 0)))

        body = io.BytesIO()
        try:
            # The raw bytes, since a small compressed body could expand without limit.
            async for piece in response.aiter_raw():
                self._require_room(len(piece))
                self._bytes += len(piece)
                body.write(piece)
        except httpx.RemoteProtocolError:
            raise ValueError("the transfer was cut short") from None
        return body.getvalue()

    def _require_room(self, size: int) -> None:
        if self._bytes + size > _MAX_BYTES:
            raise ValueError(f"a request's media are over the limit of {_MAX_BYTES >> 20} MiB")
