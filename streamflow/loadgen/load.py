"""When requests are sent."""

import asyncio
import itertools
import random
import ssl
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import httpx

from ..errors import StreamflowError
from .exchange import Exchange, Workload

_PATIENCE_SECONDS = 300


@dataclass(frozen=True)
class Level:
    """So many clients that each ask again when answered, or else Poisson arrivals at `rate` a
    second.
    """

    concurrency: int = 0
    rate: float = 0.0

    def __str__(self) -> str:
        return f"{self.concurrency} at once" if self.concurrency else f"{self.rate:g} a second"


class Target:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        # Each client would take 20 ms to make its own.
        self._tls: ssl.SSLContext = httpx.create_ssl_context()
        self._numbers = itertools.count()

    async def model(self) -> str | None:
        """The first that it lists."""
        try:
            async with self._client() as http:
                response = await http.get("/v1/models", timeout=10)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise StreamflowError(
                f"Cannot reach {self.url}: {error or type(error).__name__}"
            ) from None
        try:
            return str(response.json()["data"][0]["id"])
        except (ValueError, LookupError, TypeError):
            return None

    async def load(
        self,
        workload: Workload,
        level: Level,
        seconds: float,
        requests: int | None = None,
        seed: int = 0,
    ) -> list[Exchange]:
        """Sends for `seconds`, or sends `requests` if that is given, and waits for the replies."""
        deadline = time.monotonic() + seconds
        turns: Iterator[Any] = (
            iter(range(requests)) if requests else iter(lambda: time.monotonic() < deadline, False)
        )
        if level.concurrency:
            clients = await asyncio.gather(
                *(self._ask(workload, turns) for _ in range(level.concurrency))
            )
        else:
            rng = random.Random(seed)
            due = time.monotonic()
            started = []
            for _ in turns:
                started.append(asyncio.create_task(self._ask(workload, iter([0]))))
                due += rng.expovariate(level.rate)
                await asyncio.sleep((due if requests else min(due, deadline)) - time.monotonic())
            clients = await asyncio.gather(*started)
        return [exchange for client in clients for exchange in client]

    async def _ask(self, workload: Workload, turns: Iterator[Any]) -> list[Exchange]:
        exchanges = []
        # One each, since a shared pool's cost grows with its size.
        async with self._client() as http:
            for _ in turns:
                exchanges.append(await Exchange(workload).run(http, next(self._numbers)))
                # Or failures would be the load.
                await asyncio.sleep(0.1 if exchanges[-1].error else 0)
        return exchanges

    def _client(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(
            base_url=self.url, headers=self._headers, verify=self._tls, timeout=_PATIENCE_SECONDS
        )
