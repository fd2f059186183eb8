"""Who holds which page of a KV cache. Integers only."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class PageTable:
    """Counts references to pages 1 to `count`.

    A published page outlives its holders until the room is needed.
    """

    def __init__(self, count: int) -> None:
        self._free = list(range(count, 0, -1))
        self._holders: dict[int, int] = {}
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}
        self._unheld: OrderedDict[int, None] = OrderedDict()  # published, least recently used first

    @property
    def available(self) -> int:
        return len(self._free) + len(self._unheld)

    @property
    def held(self) -> int:
        return len(self._holders)

    def allocate(self) -> int:
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._unheld.popitem(last=False)
            del self._page_of[self._digest_of.pop(page)]
        self._holders[page] = 1
        return page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._unheld.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1

    def release(self, pages: Sequence[int]) -> None:
        # Backwards, so that a prefix's end is evicted before its start, without which it cannot be
        # found.
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._digest_of:
                    self._unheld[page] = None
                else:
                    self._free.append(page)

    def writable(self, page: int) -> bool:
        return self._holders[page] == 1 and page not in self._digest_of

    def publish(self, page: int, digest: bytes) -> None:
        """Offer a full page for reuse. `digest` identifies its content and everything before it."""
        if digest not in self._page_of and page not in self._digest_of:
            self._page_of[digest], self._digest_of[page] = page, digest

    def find(self, digest: bytes) -> int | None:
        return self._page_of.get(digest)
