"""Memory for packed weights, in pages of 2 MB where Linux gives them.

Decoding reads every weight once a step. In pages of 4 KB, much of that time goes on finding pages.
"""

import contextlib
import math
import mmap
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_REGION = 16 * _HUGE_PAGE
_CACHE_LINE = 64

_lock = threading.Lock()
_unused = memoryview(b"")
"""The rest of the latest region. A region is unmapped once no tensor lies in it."""


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Returns a CPU tensor. Small ones share a region, since each would not fill a page."""
    global _unused
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return torch.empty(shape, dtype=dtype, device="cpu")
    with _lock:
        if size > _REGION // 2:
            memory = _map_region(size)
        else:
            if size > len(_unused):
                _unused = _map_region(_REGION)
            memory = _unused
            _unused = _unused[size + -size % _CACHE_LINE :]
    return torch.frombuffer(memory[:size], dtype=dtype).view(tuple(shape))


def _map_region(size: int) -> memoryview:
    region = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # the kernel was built without huge pages
        region.madvise(mmap.MADV_HUGEPAGE)
    start = -torch.frombuffer(region, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
    return memoryview(region)[start : start + size]
