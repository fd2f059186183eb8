"""Events on their way to a client, which may read them as slowly as it plays them."""

import asyncio
import json
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from ... import sliced_json
from ...ids import new_id


class Outbox:
    """Owns the unsent events. `emit` never waits, so no other task's event splits a run of them."""

    def __init__(self) -> None:
        self._events: deque[tuple[str, object]] = deque()
        self._bytes = 0
        self._added = asyncio.Event()
        self._sent = asyncio.Event()

    def emit(self, event_type: str, owner: object = None, /, **fields: Any) -> None:
        self._add(json.dumps({"type": event_type, "event_id": new_id("event"), **fields}), owner)

    async def emit_large(self, event_type: str, /, **fields: Any) -> None:
        """Encodes the event in slices. Each `memoryview` in it is sent as base64."""
        text = await sliced_json.dump({"type": event_type, "event_id": new_id("event"), **fields})
        self._add(text, None)

    def _add(self, text: str, owner: object) -> None:
        self._events.append((text, owner))
        self._bytes += len(text)
        self._added.set()

    def withdraw(self, owner: object) -> None:
        """Drops the unsent events that were emitted with this owner."""
        self._events = deque(event for event in self._events if event[1] is not owner)
        self._bytes = sum(len(text) for text, _ in self._events)
        self._sent.set()

    async def drained_to(self, size: int) -> None:
        """Waits until at most `size` bytes are unsent."""
        while self._bytes > size:
            self._sent.clear()
            await self._sent.wait()

    async def deliver(self, send: Callable[[str], Awaitable[None]]) -> None:
        while True:
            while self._events:
                text, _ = self._events.popleft()
                self._bytes -= len(text)
                await send(text)
                self._sent.set()
            self._added.clear()
            await self._added.wait()
