"""Paged keys and values, and the contexts that stand for them on edges."""

import hashlib
import weakref
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..errors import StreamflowError
from .kv_store import KVShape, KVStore
from .lanes import Lane
from .later import Later, ends_loop, value_of
from .pages import PageTable
from .team import Team


@dataclass(eq=False, repr=False)
class Lineage:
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
        self,
        shape: KVShape,
        tokens: int,
        dtype: torch.dtype,
        device: torch.device,
        page_size: int = 16,
        *,
        _team: Team | None = None,
    ) -> None:
        self.shape = shape
        self.page_size = page_size
        self.dtype = dtype
        self.device = device
        self.zeroes_pages = True
        """For attention that reads whole pages, in which no stale NaN may stay."""
        self.resident: weakref.WeakSet[Lineage] = weakref.WeakSet()
        self.abandoned: list[Sequence[int]] = []
        self.preemptions = 0
        self._unconfirmed: list[Any] = []
        self.page_count = self.pages_for(tokens)
        self.table = PageTable(self.page_count)
        self.store = KVStore(shape, self.page_count, page_size, dtype, _team or Team(Lane(device)))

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
        """Publish what loops have confirmed, and free the pages of contexts that nothing refers to any more."""
        self._unconfirmed = [each for each in self._unconfirmed if not self._settle(*each)]
        while self.abandoned:
            self.table.release(self.abandoned.pop())

    def claim(self, context: KVContext | None, *, in_place: bool) -> Lineage:
        """A lineage that ends where `context` does and that no other job will extend."""
        if context is None:
            return Lineage(self)
        source, length = context._lineage, context.length
        if source.cache is not self:
            self._require_fit(source)
        if in_place and source.claimed == length and source.cache in (self, None):
            source.cache = self
            return source
        fork = Lineage(self, length=length, claimed=length)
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

    def has_room(self, lineage: Lineage, length: int) -> bool:
        """Whether `reserve` has nothing to do, as for most tokens."""
        return length <= len(lineage.pages) * self.page_size and not self._must_copy_tail(lineage, length)

    def pages_needed(self, lineage: Lineage, length: int) -> int:
        """How many more pages `reserve` would take."""
        return max(self.pages_for(length) - len(lineage.pages), 0) + self._must_copy_tail(lineage, length)

    def reserve(self, lineage: Lineage, length: int) -> None:
        """Make the lineage resident, with writable room up to `length`."""
        self.resident.add(lineage)
        if self._must_copy_tail(lineage, length):
            index = lineage.length // self.page_size
            shared, lineage.pages[index] = lineage.pages[index], self.table.allocate()
            self.store.copy_page(shared, lineage.pages[index])
            self.table.release([shared])
        if fresh := [self.table.allocate() for _ in range(self.pages_for(length) - len(lineage.pages))]:
            lineage.pages.extend(fresh)
            if self.zeroes_pages:
                self.store.zero(fresh)
        if lineage.gathered is not None:
            self.store.write(self.slots(lineage, 0, lineage.length), lineage.gathered)
            lineage.gathered = None

    def preempt(self, lineage: Lineage) -> None:
        """Move a lineage to host memory. Unlike recomputing, that is exact and works for any kind of entry."""
        if lineage.length and lineage.gathered is None:  # a layer at a time, since the device is short of memory
            slots, layers = self.slots(lineage, 0, lineage.length), range(self.shape.stored_layers)
            lineage.gathered = torch.cat([self.store.read(slots, layer, layer + 1).cpu() for layer in layers])
        self.table.release(lineage.pages)
        lineage.pages = array("q")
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
        lane = self.store.team.lane
        with lane.visit():  # on the caller's lane, it could read pages that this one has reused
            entries = self.store.read(self.slots(lineage, 0, length), first_layer)
        return lane.share(entries)

    def _require_fit(self, foreign: Lineage) -> None:
        wanted = (self.shape.stored_layers, 2, self.shape.heads, self.shape.head_size)
        if foreign.gathered is not None:
            given = (len(foreign.gathered), *foreign.gathered.shape[2:])
        else:
            assert foreign.cache is not None
            given = (foreign.cache.shape.stored_layers, 2, foreign.cache.shape.heads, foreign.cache.shape.head_size)
        if given != wanted:
            raise ValueError(
                f"This context has (layers, 2, heads, head size) of {given}, and the engine's have {wanted}."
            )

    def _settle(self, stop: Later[Any], lineage: Lineage, start: int, keys: Sequence[Any]) -> bool:
        if stop.ready and not ends_loop(stop):
            self._publish(lineage, start, keys)
        return stop.ready

    def _publish(self, lineage: Lineage, start: int, keys: Sequence[Any]) -> None:
        try:
            if len(lineage.keys) == start:
                lineage.keys += list(map(value_of, keys))
        except StreamflowError:  # a key that was never sampled; its request has been told
            return
        # If it has been preempted since, its next step publishes these.
        while (index := len(lineage.digests)) < len(lineage.keys) // self.page_size and lineage.gathered is None:
            page_keys = lineage.keys[index * self.page_size : (index + 1) * self.page_size]
            lineage.digests.append(_digest(lineage.digests, page_keys))
            self.table.publish(lineage.pages[index], lineage.digests[-1])

    def _must_copy_tail(self, lineage: Lineage, length: int) -> bool:
        index, filled = divmod(lineage.length, self.page_size)
        writes_into_tail = lineage.gathered is None and filled > 0 and length > lineage.length
        return writes_into_tail and not self.table.writable(lineage.pages[index])


def _digest(earlier: list[bytes], keys: Sequence[Any]) -> bytes:
    return hashlib.blake2b((earlier[-1] if earlier else b"") + repr(list(keys)).encode(), digest_size=16).digest()
