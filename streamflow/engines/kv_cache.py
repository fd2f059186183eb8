"""Paged keys and values, and the contexts that stand for them on edges."""

import contextlib
import hashlib
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import StreamflowError
from ..kernels.attention import BLANK_PAGE
from .lanes import Lane
from .later import Later, ends_loop, value_of
from .pages import PageTable


class KVShape(NamedTuple):
    layers: int
    heads: int
    head_size: int
    record_width: int = 0
    """How many more values a step records beside each entry, for whoever reads the context later."""

    @property
    def stored_layers(self) -> int:
        """Records are kept as further layers, so they are shared, forked, preempted and sent with the entries."""
        return self.layers + -(-self.record_width // (2 * self.heads * self.head_size))

    def bytes_for(self, tokens: int, dtype: torch.dtype) -> int:
        return 2 * self.stored_layers * self.heads * self.head_size * tokens * dtype.itemsize


@dataclass(eq=False, repr=False)
class Lineage:
    """The storage behind a run of contexts, each of which extends the one before.

    Its `length` entries are `gathered` in one tensor, or else in `pages` of its cache.
    """

    cache: "KVCache | None" = None
    pages: list[int] = field(default_factory=list)
    gathered: Tensor | None = None
    length: int = 0
    claimed: int = 0
    """How far jobs have undertaken to extend it. A context that ends earlier must fork."""
    keys: list[Any] = field(default_factory=list)
    """What identifies each of the leading entries, for prefix reuse. It stops at the first that has no key."""
    digests: list[bytes] = field(default_factory=list)
    reused: int = 0
    rank: int = 0

    def __del__(self) -> None:
        if self.cache is not None:
            self.cache.abandoned.append(self.pages)  # the collector may run mid-update, so touch no table here


@dataclass(frozen=True, slots=True, eq=False)
class KVContext:
    """The keys and values of a sequence so far, as an immutable value.

    Extending one context twice forks it, copying on write. Its pages are freed when the last reference goes.
    """

    _lineage: Lineage
    length: int

    @classmethod
    def from_tensor(cls, entries: Tensor, keys: Sequence[Any] = (), reused: int = 0) -> "KVContext":
        """A context from [layers, length, 2, heads, head_size]. It takes pages when a step first reads it."""
        lineage = Lineage()
        lineage.gathered, lineage.keys, lineage.reused = entries, list(keys), reused
        lineage.length = lineage.claimed = entries.shape[1]
        return cls(lineage, lineage.length)

    def to_tensor(self, first_layer: int = 0) -> Tensor:
        """[layers, length, 2, heads, head_size]"""
        lineage = self._lineage
        if lineage.gathered is not None:
            return lineage.gathered[first_layer:, : self.length]
        assert lineage.cache is not None
        return lineage.cache.gather(lineage, self.length, first_layer)

    def records(self, shape: KVShape) -> Tensor:
        """What `step.record` was given for each entry, in whichever request computed it: [length, record_width]."""
        return self.to_tensor(shape.layers).transpose(0, 1).flatten(1)[:, : shape.record_width]

    @property
    def keys(self) -> list[Any]:
        if self._lineage.cache is not None:
            self._lineage.cache.collect()
        return self._lineage.keys[: self.length]

    @property
    def reused(self) -> int:
        """How many of the entries came from the prefix cache."""
        return min(self._lineage.reused, self.length)


class KVCache:
    """A pool of pages. Engines that read each other's contexts share one."""

    def __init__(
        self, shape: KVShape, tokens: int, dtype: torch.dtype, device: torch.device, page_size: int = 16
    ) -> None:
        self.shape = shape
        self.page_size = page_size
        self.dtype = dtype
        self.device = device
        self.lane = Lane(device)
        """Its engine's."""
        self.zeroes_pages = True
        """For attention that reads whole pages, in which no stale NaN may stay."""
        self.resident: weakref.WeakSet[Lineage] = weakref.WeakSet()
        self.abandoned: list[list[int]] = []
        self.preemptions = 0
        self._unconfirmed: list[Any] = []
        self._allocate(tokens)

    @property
    def nbytes(self) -> int:
        return self._store.nbytes

    def grow(self, factor: float) -> None:
        """Only while no context exists. The old pool is freed first, so both need not fit."""
        self.collect()
        assert not self.table.held
        tokens = self.page_count * self.page_size
        del self._store, self.layer_pages, self.layer_slots
        torch.cuda.empty_cache()
        try:
            self._allocate(int(tokens * factor))
        except torch.OutOfMemoryError:  # another program has taken the memory
            self._allocate(tokens)

    def _allocate(self, tokens: int) -> None:
        self.page_count = self.pages_for(tokens)
        self.table = PageTable(self.page_count)
        self.spare_slot = (self.page_count + 1) * self.page_size
        """Where padding rows write. Nothing reads it."""
        # Left unwritten, so that on a CPU a page costs memory only once it has been used.
        size = (
            self.shape.stored_layers,
            self.page_count + 2,
            self.page_size,
            2,
            self.shape.heads,
            self.shape.head_size,
        )
        self._store = torch.empty(size, dtype=self.dtype, device=self.device)
        self._store[:, BLANK_PAGE].zero_()
        self.layer_pages = self._store.unbind()
        self.layer_slots = self._store.flatten(1, 2).unbind()

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def collect(self) -> None:
        """Publish what loops have confirmed, and free the pages of contexts that nothing refers to any more."""
        self._unconfirmed = [each for each in self._unconfirmed if not self._settle(*each)]
        while self.abandoned:
            self.table.release(self.abandoned.pop())

    def claim(self, context: KVContext | None, *, in_place: bool) -> Lineage:
        """A lineage that ends where `context` does and that no other job will extend."""
        fork = Lineage()
        fork.cache = self
        if context is None:
            return fork
        source, length = context._lineage, context.length
        if in_place and source.claimed == length and source.cache in (self, None):
            source.cache = self
            return source
        fork.length = fork.claimed = length
        fork.keys, fork.reused, fork.rank = context.keys, context.reused, source.rank
        if source.cache is self and source.gathered is None:
            fork.digests = source.digests[: length // self.page_size]
            fork.pages = source.pages[: self.pages_for(length)]
            self.table.share(fork.pages)
            self.resident.add(fork)
        else:
            fork.gathered = context.to_tensor()
        return fork

    def reuse_prefix(self, lineage: Lineage, keys: Sequence[Any]) -> int:
        """Extend by as many published pages as match `keys`. Returns the number of entries gained."""
        size, gained = self.page_size, 0
        if (
            lineage.gathered is not None
            or not lineage.length == len(lineage.digests) * size == len(lineage.pages) * size
        ):
            return 0
        while gained + size <= len(keys):
            digest = _digest(lineage.digests, keys[gained : gained + size])
            if (page := self.table.find(digest)) is None:
                break
            self.table.share([page])
            self.resident.add(lineage)
            lineage.pages.append(page)
            lineage.digests.append(digest)
            gained += size
        lineage.keys += keys[:gained]
        lineage.length += gained
        lineage.reused += gained
        return gained

    def pages_needed(self, lineage: Lineage, length: int) -> int:
        """How many more pages `reserve` would take."""
        return max(self.pages_for(length) - len(lineage.pages), 0) + self._must_copy_tail(lineage, length)

    def reserve(self, lineage: Lineage, length: int) -> None:
        """Make the lineage resident, with writable room up to `length`."""
        self.resident.add(lineage)
        if self._must_copy_tail(lineage, length):
            index = lineage.length // self.page_size
            shared, lineage.pages[index] = lineage.pages[index], self.table.allocate()
            self._store[:, lineage.pages[index]] = self._store[:, shared]
            self.table.release([shared])
        if fresh := [self.table.allocate() for _ in range(self.pages_for(length) - len(lineage.pages))]:
            lineage.pages += fresh
            if self.zeroes_pages:
                self._store.index_fill_(1, self._index(fresh), 0)
        if lineage.gathered is not None:
            slots = self._index(self.slots(lineage, 0, lineage.length))
            self._store.flatten(1, 2).index_copy_(1, slots, lineage.gathered.to(self._store))
            lineage.gathered = None

    def preempt(self, lineage: Lineage) -> None:
        """Move a lineage to host memory. Unlike recomputing, that is exact and works for any kind of entry."""
        if lineage.length and lineage.gathered is None:  # a layer at a time, since the device is short of memory
            slots = self._index(self.slots(lineage, 0, lineage.length))
            lineage.gathered = torch.stack([layer.index_select(0, slots).cpu() for layer in self.layer_slots])
        self.table.release(lineage.pages)
        lineage.pages = []
        self.resident.discard(lineage)
        self.preemptions += 1

    def commit(self, lineage: Lineage, count: int, keys: Sequence[Any] | None, unless: Later[Any] | None) -> None:
        """Record that a step wrote `count` more entries, and publish the pages that they filled.

        If the step may be one too many for its loop, as `unless` will tell, that waits until it is known not to be.
        """
        if keys is not None and unless is not None:
            self._unconfirmed.append((unless, lineage, lineage.length, keys))
        elif keys is not None:
            self._publish(lineage, lineage.length, keys)
        lineage.length += count

    def shorten(self, lineage: Lineage, length: int) -> None:
        """Drop the later entries, which no context may refer to."""
        kept = self.pages_for(length)
        self.table.release(lineage.pages[kept:])
        del lineage.pages[kept:]
        lineage.length = lineage.claimed = length

    def slots(self, lineage: Lineage, start: int, stop: int) -> list[int]:
        size = self.page_size
        return [lineage.pages[entry // size] * size + entry % size for entry in range(start, stop)]

    def gather(self, lineage: Lineage, length: int, first_layer: int = 0) -> Tensor:
        with self.lane.visit():  # on the caller's lane, it could read pages that this one has reused
            slots = self._index(self.slots(lineage, 0, length))
            entries = self._store[first_layer:].flatten(1, 2).index_select(1, slots)
        return self.lane.share(entries)

    def _settle(self, stop: Later[Any], lineage: Lineage, start: int, keys: Sequence[Any]) -> bool:
        if stop.ready and not ends_loop(stop):
            self._publish(lineage, start, keys)
        return stop.ready

    def _publish(self, lineage: Lineage, start: int, keys: Sequence[Any]) -> None:
        with contextlib.suppress(StreamflowError):  # a key that was never sampled; its request has been told
            if len(lineage.keys) == start:
                lineage.keys += list(map(value_of, keys))
        if lineage.gathered is not None:  # preempted since; its next step publishes these
            return
        for index in range(len(lineage.digests), len(lineage.keys) // self.page_size):
            page_keys = lineage.keys[index * self.page_size : (index + 1) * self.page_size]
            lineage.digests.append(_digest(lineage.digests, page_keys))
            self.table.publish(lineage.pages[index], lineage.digests[-1])

    def _must_copy_tail(self, lineage: Lineage, length: int) -> bool:
        index, filled = divmod(lineage.length, self.page_size)
        writes_into_tail = lineage.gathered is None and filled > 0 and length > lineage.length
        return writes_into_tail and not self.table.writable(lineage.pages[index])

    def _index(self, values: list[int]) -> Tensor:
        return self.lane.upload([torch.tensor(values, dtype=torch.int64)])[0]


def _digest(earlier: list[bytes], keys: Sequence[Any]) -> bytes:
    return hashlib.blake2b((earlier[-1] if earlier else b"") + repr(list(keys)).encode(), digest_size=16).digest()
