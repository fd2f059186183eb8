"""Policies that cut by counting items."""

from typing import Any

from ..errors import GraphError
from .base import Backlog, Chunk, ChunkPolicy, Cut


def _at_least(minimum: int, name: str, value: int) -> int:
    if value < minimum:
        raise GraphError(f"A chunk policy's {name} must be at least {minimum}, not {value}.")
    return value


def _cut(backlog: Backlog, size: int, right: int = 0) -> Cut | None:
    """Cuts `size` items and `right` of look-ahead, or fewer at the end of a segment."""
    waiting = len(backlog.items)
    if waiting < size + right and not backlog.ended:
        return None
    new = min(size, waiting)
    return Cut(new, min(right, waiting - new))


class Fixed(ChunkPolicy):
    """Chunks of `size` items.

    With `endless`, empty chunks follow the stream, so the consumer outlives its producer.
    """

    def __init__(self, size: int, *, endless: bool = False) -> None:
        self.size = _at_least(1, "size", size)
        self.endless = endless

    def cut(self, backlog: Backlog) -> Cut | None:
        return _cut(backlog, self.size)


class Arrived(ChunkPolicy):
    """All the items that have arrived, so that one firing does the work of several.

    The cuts depend on timing, so what the op writes must not depend on them. `endless` is as for
    `Fixed`.
    """

    sees_all = True

    def __init__(self, *, endless: bool = False) -> None:
        self.endless = endless

    def cut(self, backlog: Backlog) -> Cut | None:
        return Cut(len(backlog.items))


class SlidingWindow(ChunkPolicy):
    """The latest `size` items: first when that many have come, then after every `stride` more."""

    def __init__(self, size: int, stride: int = 1) -> None:
        self.stride = _at_least(1, "stride", stride)
        self.size = _at_least(stride, "size", size)
        self.left = size - stride

    def cut(self, backlog: Backlog) -> Cut | None:
        return _cut(backlog, self.stride if backlog.before else self.size)


class ContextWindow(ChunkPolicy):
    """Chunks of `size` new items between `left` and `right` items of context.

    The context is shorter at a segment's two ends.
    """

    def __init__(self, size: int, *, left: int = 0, right: int = 0) -> None:
        self.size = _at_least(1, "size", size)
        self.left = _at_least(0, "left context", left)
        self.right = _at_least(0, "right context", right)

    def cut(self, backlog: Backlog) -> Cut | None:
        return _cut(backlog, self.size, self.right)


class Ramp(ContextWindow):
    """A context window whose size starts at `first` and doubles up to `largest`.

    The small chunks are for latency, and the large ones for throughput.
    """

    def __init__(self, first: int, largest: int, *, left: int = 0, right: int = 0) -> None:
        self.first = _at_least(1, "first size", first)
        super().__init__(_at_least(first, "largest size", largest), left=left, right=right)

    def cut(self, backlog: Backlog) -> Cut | None:
        doublings = min(backlog.index - backlog.held_back, self.size.bit_length())
        size = min(self.first << doublings, self.size)
        return _cut(backlog, size, self.right)


class Gather(ChunkPolicy):
    """A whole segment as one list, even an empty one."""

    keeps_empty = True

    def cut(self, backlog: Backlog) -> Cut | None:
        return None

    def present(self, chunk: Chunk) -> list[Any]:
        return chunk.items


class Repeat(ChunkPolicy):
    """Each item in turn, then the last for ever.

    This makes a plain value available to every firing.
    """

    left = 1
    endless = True

    def cut(self, backlog: Backlog) -> Cut | None:
        return Cut(1)

    def present(self, chunk: Chunk) -> Any:
        return chunk.items[-1]
