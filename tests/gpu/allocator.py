"""A model of torch's caching allocator, in integers alone.

Segments are taken from the device and split into blocks. A freed block stays with its stream, or
its graphs' pool, and joins its free neighbours. Segments are as large as the request, so that tiny
models fragment as real ones do.
"""

import bisect
import itertools

import torch

_ALIGNMENT = 512


class Segment:
    def __init__(self, owner, size):
        self.owner = owner
        self.size = size
        self.mapped = True
        self.gaps = {}
        """The size of each free run, by its start."""


class Block:
    """Freed when the last tensor that has it goes."""

    def __init__(self, allocator, segment, start, size):
        self._allocator = allocator
        self.segment = segment
        self._place = (start, size)

    def __del__(self):
        # The collector may run in mid-allocation.
        self._allocator.freed.append((self.segment, *self._place))


class Allocator:
    def __init__(self, capacity):
        self.capacity = capacity
        self.freed = []
        self._segments = {}
        self._gaps_by_size = {}
        self._numbers = itertools.count()
        self._allocated = 0
        self.reserved = 0
        self.peak_allocated = 0
        self.peak_reserved = 0
        self.pools = set()

    @property
    def allocated(self):
        self._collect()
        return self._allocated

    def reserved_by(self, owner):
        return sum(segment.size for segment in self._segments if segment.owner is owner)

    def allocate(self, size, owner):
        """`owner` is a stream or, during a capture, one of `pools`."""
        self._collect()
        size = max(size + -size % _ALIGNMENT, _ALIGNMENT)
        gaps = self._gaps_by_size.setdefault(owner, [])
        if (index := bisect.bisect_left(gaps, (size,))) < len(gaps):
            room, _, start, segment = gaps[index]
            self._close_gap(segment, start)
            if room > size:
                self._open_gap(segment, start + size, room - size)
        else:
            segment = self._new_segment(size, owner)
            start = 0
        self._allocated += size
        self.peak_allocated = max(self.peak_allocated, self._allocated)
        return Block(self, segment, start, size)

    def empty_cache(self):
        self._collect()
        for segment in list(self._segments):
            if segment.gaps.get(0) == segment.size and segment.owner not in self.pools:
                self._close_gap(segment, 0)
                segment.mapped = False
                self.reserved -= segment.size
                del self._segments[segment]

    def reset_peaks(self):
        self.peak_allocated = self.allocated
        self.peak_reserved = self.reserved

    def _new_segment(self, size, owner):
        # Nothing can be freed during a capture.
        if self.reserved + size > self.capacity and owner not in self.pools:
            self.empty_cache()
        if self.reserved + size > self.capacity:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self._segments[segment := Segment(owner, size)] = next(self._numbers)
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return segment

    def _collect(self):
        while self.freed:
            segment, start, size = self.freed.pop()
            self._allocated -= size
            if start + size in segment.gaps:
                size += self._close_gap(segment, start + size)
            for before in [other for other, room in segment.gaps.items() if other + room == start]:
                start = before
                size = size + self._close_gap(segment, before)
            self._open_gap(segment, start, size)

    def _open_gap(self, segment, start, size):
        segment.gaps[start] = size
        bisect.insort(
            self._gaps_by_size[segment.owner], (size, self._segments[segment], start, segment)
        )

    def _close_gap(self, segment, start):
        size = segment.gaps.pop(start)
        gaps = self._gaps_by_size[segment.owner]
        del gaps[bisect.bisect_left(gaps, (size, self._segments[segment], start))]
        return size
