"""Allocates and frees the pages of a KV cache, by reference count. It holds no tensors."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class PageTable:
    """Owns the reference counts of pages 1 to `count`, and the index of the prefix cache.

    A page is free, held or evictable. A published page becomes evictable when its last holder lets
    go, and can be found by its digest until its room is needed.
    """

    def __init__(self, count: int) -> None:
        self._free = list(range(count, 0, -1))
        self._ref_counts: dict[int, int] = {}
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    @property
    def held(self) -> int:
        return len(self._ref_counts)

    def allocate(self) -> int:
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._evictable.popitem(last=False)
            del self._page_of[self._digest_of.pop(page)]
        self._ref_counts[page] = 1
        return page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._evictable.pop(page, None)
            self._ref_counts[page] = self._ref_counts.get(page, 0) + 1

    def release(self, pages: Sequence[int]) -> None:
        """Drops a reference to each page, and frees those that had no other."""
        # Backwards, so that a prefix's end is evicted before its start, without which it cannot be
        # found.
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if not self._ref_counts[page]:
                del self._ref_counts[page]
                if page in self._digest_of:
                    self._evictable[page] = None
                else:
                    self._free.append(page)

    def writable(self, page: int) -> bool:
        return self._ref_counts[page] == 1 and page not in self._digest_of

    def publish(self, page: int, digest: bytes) -> None:
        """Offer a full page for reuse. `digest` identifies its content and everything before it."""
        if digest not in self._page_of and page not in self._digest_of:
            self._page_of[digest] = page
            self._digest_of[page] = digest

    def find(self, digest: bytes) -> int | None:
        return self._page_of.get(digest)
