"""Tunes the allocator and the garbage collector for serving, once loading is over."""

import contextlib
import ctypes
import gc

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
# More than a large batch makes in a step, all of which are soon freed.
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


def settle_memory() -> None:
    gc.collect()
    # glibc would keep the hundreds of megabytes that loading frees, yet give back what each step
    # is about to use again.
    with contextlib.suppress(OSError, AttributeError):
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
    # Otherwise each full collection walks every imported module: tens of milliseconds.
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
