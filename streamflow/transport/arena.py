"""Shared memory for tensors. Each process writes to its own arena and reads the others'."""

import bisect
import mmap
import os
import tempfile

import numpy as np
from numpy.typing import NDArray

ARENA_BYTES = 256 << 20
_ALIGNMENT = 64


def create_arena(size: int = ARENA_BYTES) -> int:
    """Returns a descriptor of new shared memory, for children to inherit.

    The memory has no name, so no crash can leave it behind.
    """
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("streamflow-arena")
    else:
        descriptor, path = tempfile.mkstemp()
        os.unlink(path)
    os.ftruncate(descriptor, size)
    return descriptor


def map_arena(descriptor: int) -> NDArray[np.uint8]:
    return np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)


class Slots:
    """Owns the record of which ranges of an arena are in use.

    Allocation is first-fit, which keeps to the low addresses and so touches little memory.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._taken: list[tuple[int, int]] = []  # each slot's start and stop, in order

    def __len__(self) -> int:
        return len(self._taken)

    def allocate(self, size: int) -> int | None:
        offset = 0
        for index, (start, stop) in enumerate([*self._taken, (self._size, self._size)]):
            if start - offset >= size:
                padding = -size % _ALIGNMENT
                self._taken.insert(index, (offset, offset + size + padding))
                return offset
            offset = stop
        return None

    def free(self, offset: int) -> None:
        del self._taken[bisect.bisect_left(self._taken, (offset,))]
