"""Paged keys and values, and the contexts that stand for them on edges."""

import hashlib
import weakref
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...errors import StreamflowError
from ..device.later import Later, ends_loop, value_of
from ..device.streams import DeviceStream
from ..device.tp_group import TPGroup
from .pages import PageTable
from .store import KVShape, KVStore


@dataclass(eq=False, repr=False)
class KVSequence:
    """The storage behind a run of contexts, each of which extends the one before.

    Its `length` entries are `gathered` in one tensor, or else in `pages` of its cache.
    """

    cache: "KVCache | None" = None
    pages: "array[int]" = field(default_factory=lambda: array("q"))
    """Not a list, so that a step copies them to its tables at no cost for each."""
    gathered: Tensor | None = None
    length: int = 0
    claimed: int = 0
    """How far jobs have undertaken to extend it. A context that ends earlier must fork."""
    keys: list[Any] = field(default_factory=list)
    """What identifies each of the leading entries, for prefix reuse.

    It stops at the first that has no key.
    """
    digests: list[bytes] = field(default_factory=list)
    reused: int = 0
    request: int = 0

    def __del__(self) -> None:
        if self.cache is not None:
            # The collector may run mid-update, so touch no table here.
            self.cache.abandoned.append(self.pages)


@dataclass(frozen=True, slots=True, eq=False)
class KVContext:
    """The keys and values of a sequence so far, as an immutable value.

    Extending one context twice forks it, copying on write. Its pages are freed when the last
    reference goes.
    """

    _sequence: KVSequence
    length: int

    @classmethod
    def from_tensor(cls, entries: Tensor, keys: Sequence[Any] = (), reused: int = 0) -> "KVContext":
        """A context from [layers, length, 2, heads, head_size].

        It takes pages when a step first reads it.
        """
        sequence = KVSequence()
        sequence.gathered = entries
        sequence.keys = list(keys)
        sequence.reused = reused
        sequence.length = sequence.claimed = entries.shape[1]
        return cls(sequence, sequence.length)

    def to_tensor(self, first_layer: int = 0) -> Tensor:
        """[layers, length, 2, heads, head_size]"""
        sequence = self._sequence
        if sequence.gathered is not None:
            return sequence.gathered[first_layer:, : self.length]
        assert sequence.cache is not None
        return sequence.cache.gather(sequence, self.length, first_layer)

    def records(self, shape: KVShape) -> Tensor:
        """What `step.record` was given for each entry, in whichever request computed it: [length,
        record_width].
        """
        return self.to_tensor(shape.layers).transpose(0, 1).flatten(1)[:, : shape.record_width]

    @property
    def keys(self) -> list[Any]:
        if self._sequence.cache is not None:
            self._sequence.cache.collect()
        return self._sequence.keys[: self.length]

    @property
    def reused(self) -> int:
        """How many of the entries came from the prefix cache."""
        return min(self._sequence.reused, self.length)


class KVCache:
    """A pool of pages. Engines that read each other's contexts share one."""

    def __init__(
        self,
        shape: KVShape,
        tokens: int,
        dtype: torch.dtype,
        device: torch.device,
        page_size: int = 16,
        *,
        _tp_group: TPGroup | None = None,
    ) -> None:
        self.shape = shape
        self.page_size = page_size
        self.dtype = dtype
        self.device = device
        self.zeroes_pages = True
        """For attention that reads whole pages, in which no stale NaN may stay."""
        self.resident: weakref.WeakSet[KVSequence] = weakref.WeakSet()
        self.abandoned: list[Sequence[int]] = []
        self.preemptions = 0
        self._unconfirmed: list[Any] = []
        self.page_count = self.pages_for(tokens)
        self.table = PageTable(self.page_count)
        self.store = KVStore(
            shape, self.page_count, page_size, dtype, _tp_group or TPGroup(DeviceStream(device))
        )

    def grow(self, factor: float) -> None:
        """Only while no context exists."""
        self.collect()
        assert not self.table.held
        try:
            self.store.resize(grown := int(self.page_count * factor))
            self.page_count = grown
        except torch.OutOfMemoryError:  # another program has taken the memory
            self.store.resize(self.page_count)
        self.table = PageTable(self.page_count)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def collect(self) -> None:
        """Publish what loops have confirmed, and free the pages of contexts that nothing refers to
        any more.
        """
        self._unconfirmed = [each for each in self._unconfirmed if not self._settle(*each)]
        while self.abandoned:
            self.table.release(self.abandoned.pop())

    def claim(self, context: KVContext | None, *, in_place: bool) -> KVSequence:
        """A sequence that ends where `context` does and that no other job will extend."""
        if context is None:
            return KVSequence(self)
        source = context._sequence
        length = context.length
        if source.cache is not self:
            self._require_fit(source)
        if in_place and source.claimed == length and source.cache in (self, None):
            source.cache = self
            return source
        fork = KVSequence(self, length=length, claimed=length)
        fork.keys = context.keys
        fork.reused = context.reused
        fork.request = source.request
        if source.cache is self and source.gathered is None:
            fork.digests = source.digests[: length // self.page_size]
            fork.pages = source.pages[: self.pages_for(length)]
            self.table.share(fork.pages)
            self.resident.add(fork)
        else:
            fork.gathered = context.to_tensor()
        return fork

    def reuse_prefix(self, sequence: KVSequence, keys: Sequence[Any]) -> int:
        """Extend by as many published pages as match `keys`.

        Returns the number of entries gained.
        """
        size = self.page_size
        gained = 0
        if (
            sequence.gathered is not None
            or not sequence.length == len(sequence.digests) * size == len(sequence.pages) * size
        ):
            return 0
        while gained + size <= len(keys):
            digest = _digest(sequence.digests, keys[gained : gained + size])
            if (page := self.table.find(digest)) is None:
                break
            self.table.share([page])
            self.resident.add(sequence)
            sequence.pages.append(page)
            sequence.digests.append(digest)
            gained += size
        sequence.keys += keys[:gained]
        sequence.length += gained
        sequence.reused += gained
        return gained

    def has_room(self, sequence: KVSequence, length: int) -> bool:
        """Whether `reserve` has nothing to do, as for most tokens."""
        return length <= len(sequence.pages) * self.page_size and not self._must_copy_tail(
            sequence, length
        )

    def pages_needed(self, sequence: KVSequence, length: int) -> int:
        """How many more pages `reserve` would take."""
        return max(self.pages_for(length) - len(sequence.pages), 0) + self._must_copy_tail(
            sequence, length
        )

    def reserve(self, sequence: KVSequence, length: int) -> None:
        """Make the sequence resident, with writable room up to `length`."""
        self.resident.add(sequence)
        if self._must_copy_tail(sequence, length):
            index = sequence.length // self.page_size
            shared = sequence.pages[index]
            sequence.pages[index] = self.table.allocate()
            self.store.copy_page(shared, sequence.pages[index])
            self.table.release([shared])
        if fresh := [
            self.table.allocate() for _ in range(self.pages_for(length) - len(sequence.pages))
        ]:
            sequence.pages.extend(fresh)
            if self.zeroes_pages:
                self.store.zero(fresh)
        if sequence.gathered is not None:
            self.store.write(self.slots(sequence, 0, sequence.length), sequence.gathered)
            sequence.gathered = None

    def preempt(self, sequence: KVSequence) -> None:
        """Move a sequence to host memory.

        Unlike recomputing, that is exact and works for any kind of entry.
        """
        # A layer at a time, since the device is short of memory.
        if sequence.length and sequence.gathered is None:
            slots = self.slots(sequence, 0, sequence.length)
            layers = range(self.shape.stored_layers)
            sequence.gathered = torch.cat(
                [self.store.read(slots, layer, layer + 1).cpu() for layer in layers]
            )
        self.table.release(sequence.pages)
        sequence.pages = array("q")
        self.resident.discard(sequence)
        self.preemptions += 1

    def commit(
        self,
        sequence: KVSequence,
        count: int,
        keys: Sequence[Any] | None,
        pending_stop: Later[Any] | None,
    ) -> None:
        """Record that a step wrote `count` more entries, and publish the pages that they filled.

        A speculative step's pages are published only once `pending_stop` has turned out false.
        """
        if keys is not None and pending_stop is not None:
            self._unconfirmed.append((pending_stop, sequence, sequence.length, keys))
        elif keys is not None:
            self._publish(sequence, sequence.length, keys)
        sequence.length += count

    def shorten(self, sequence: KVSequence, length: int) -> None:
        """Drop the later entries, which no context may refer to."""
        kept = self.pages_for(length)
        self.table.release(sequence.pages[kept:])
        del sequence.pages[kept:]
        sequence.length = sequence.claimed = length

    def slots(self, sequence: KVSequence, start: int, stop: int) -> list[int]:
        size = self.page_size
        return [sequence.pages[entry // size] * size + entry % size for entry in range(start, stop)]

    def gather(self, sequence: KVSequence, length: int, first_layer: int = 0) -> Tensor:
        stream = self.store.tp_group.stream
        with stream.visit():  # on the caller's stream, it could read pages that this one has reused
            entries = self.store.read(self.slots(sequence, 0, length), first_layer)
        return stream.share(entries)

    def _require_fit(self, foreign: KVSequence) -> None:
        wanted = (self.shape.stored_layers, 2, self.shape.heads, self.shape.head_size)
        if foreign.gathered is not None:
            given = (len(foreign.gathered), *foreign.gathered.shape[2:])
        else:
            assert foreign.cache is not None
            given = (
                foreign.cache.shape.stored_layers,
                2,
                foreign.cache.shape.heads,
                foreign.cache.shape.head_size,
            )
        if given != wanted:
            raise ValueError(
                f"This context has (layers, 2, heads, head size) of {given}, and the engine's "
                f"have {wanted}."
            )

    def _settle(
        self, stop: Later[Any], sequence: KVSequence, start: int, keys: Sequence[Any]
    ) -> bool:
        if stop.ready and not ends_loop(stop):
            self._publish(sequence, start, keys)
        return stop.ready

    def _publish(self, sequence: KVSequence, start: int, keys: Sequence[Any]) -> None:
        try:
            if len(sequence.keys) == start:
                sequence.keys += list(map(value_of, keys))
        except StreamflowError:  # a key that was never sampled; its request has been told
            return
        # If it has been preempted since, its next step publishes these.
        while (index := len(sequence.digests)) < len(
            sequence.keys
        ) // self.page_size and sequence.gathered is None:
            page_keys = sequence.keys[index * self.page_size : (index + 1) * self.page_size]
            sequence.digests.append(_digest(sequence.digests, page_keys))
            self.table.publish(sequence.pages[index], sequence.digests[-1])

    def _must_copy_tail(self, sequence: KVSequence, length: int) -> bool:
        index, filled = divmod(sequence.length, self.page_size)
        writes_into_tail = sequence.gathered is None and filled > 0 and length > sequence.length
        return writes_into_tail and not self.table.writable(sequence.pages[index])


def _digest(earlier: list[bytes], keys: Sequence[Any]) -> bytes:
    return hashlib.blake2b(
        (earlier[-1] if earlier else b"") + repr(list(keys)).encode(), digest_size=16
    ).digest()
