"""The two ends of an edge, for one request. They call each other directly, or through `FarEnd` across processes."""

from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from ..chunk_policies.chunker import STARVED, Chunker

Probe = tuple[int, int]
"""The place in its Walk of the gate that sent it, and a serial number."""


class FarEnd:
    """Stands for the end of an edge that is in another process. Each call becomes a message of the same name."""

    def __init__(self, send: Callable[..., None]) -> None:
        self._send = send

    def deliver(self, items: list[Any]) -> None:
        self._send("deliver", items)

    def grant(self, credit: int) -> None:
        self._send("grant", credit)

    def hang_up(self) -> None:
        self._send("hang_up")

    def probe(self, probe: Probe) -> None:
        self._send("probe", probe)


class Writer(Protocol):
    full_outlets: set["Outlet"]
    wake: Callable[[], None]

    def check_wanted(self) -> None: ...


class Reader(Protocol):
    wake: Callable[[], None]

    def take_probe(self, probe: Probe, inlet: "Inlet") -> None: ...


class Outlet:
    """The writer's end. A stage fires only while it has credit, and one firing may overdraw it."""

    reader: "Inlet | FarEnd"

    def __init__(self, credit: int, writer: Writer) -> None:
        self.open = True
        self.takes_guesses = self.hands_over = False
        self.on_write: Callable[[], None] | None = None
        self._credit, self._writer = credit, writer

    def write(self, items: list[Any]) -> None:
        if self.open and items:
            self._credit -= len(items)
            if self._credit <= 0:
                self._writer.full_outlets.add(self)
            if self.on_write:
                self.on_write()
            self.reader.deliver(items)

    def grant(self, credit: int) -> None:
        self._credit += credit
        if self._credit > 0 and self in self._writer.full_outlets:
            self._unblock()

    def hang_up(self) -> None:
        self.open = False
        self._writer.check_wanted()
        self._unblock()

    def _unblock(self) -> None:
        self._writer.full_outlets.discard(self)
        self._writer.wake()


class Inlet:
    """The reader's end. Credit returns as items pass into the chunk policy, so a window may exceed the credit."""

    writer: Outlet | FarEnd

    def __init__(self, credit: int, chunker: Chunker | None, reader: Reader) -> None:
        self.starved = False
        """Whether the reader is waiting for this edge, and for nothing else."""
        self.probe_sent: Probe | None = None
        """The probe that the reader has sent since it began to wait."""
        self.entangled: list[Inlet] = []
        """The reader's other inlets whose writers, if blocked, could be what keeps this one waiting."""
        self.on_arrival: list[Callable[[list[Any]], None]] = []
        """Such as, if the writer is on another lane, what makes its tensors safe to use on the reader's."""
        self._arrived: deque[Any] = deque()
        self._chunker = chunker
        self._owed = 0
        self._worth_granting = (credit + 1) // 2
        self._open = True
        self._reader = reader

    def deliver(self, items: list[Any]) -> None:
        if self._open:
            for note in self.on_arrival:
                note(items)
            self._arrived.extend(items)
            self._owed += len(items)
            self.starved, self.probe_sent = False, None
            self._reader.wake()

    def probe(self, probe: Probe) -> None:
        """The writer is waiting for an item, and all that it wrote before has arrived. See `gates.send_probe`."""
        if self.starved and self._open:
            self._reader.take_probe(probe, self)

    def pull(self) -> Any:
        """The next item, chunk or marker, or STARVED."""
        arrived = self._arrived
        item = self._chunker.pull(arrived) if self._chunker else arrived.popleft() if arrived else STARVED
        if (taken := self._owed - len(arrived)) >= self._worth_granting:
            self._repay(taken)
        self.starved = item is STARVED
        if self.starved:
            for other in self.entangled:
                if other._owed >= other._worth_granting:
                    other._repay(other._owed)  # its queue outgrows its credit, which is the only way out of a deadlock
        return item

    def close(self) -> None:
        self._open, self._chunker = False, None
        self._arrived.clear()
        self.writer.hang_up()

    def _repay(self, credit: int) -> None:
        self._owed -= credit
        self.writer.grant(credit)


class Feed:
    """A stream that is stored whole, so that each Walk which takes it as an input reads it from the start."""

    def __init__(self, items: list[Any] | None = None) -> None:
        self.items = items or []
        self.wake: Callable[[], None] = lambda: None

    def extend(self, items: list[Any]) -> None:
        self.items += items
        self.wake()
