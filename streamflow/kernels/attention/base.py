"""The interface that attention backends share."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

BLANK_PAGE = 0
"""A page that is always zero, and pads page lists.

Another request's page would not do, since a NaN there poisons the sum even when it is masked.
"""

Stage = Callable[[Tensor], Callable[[], Tensor]]
"""Takes a CPU tensor, and returns a getter for its device copy, to call once the step has begun."""

Attend = Callable[[Tensor, Tensor, int | None, float | None], Tensor]
"""(query, stored, window, scale) -> [rows, heads * size]

`query` is [rows, heads, size], and `stored` is [pages, page_size, 2, kv_heads, size].
"""


class Span(NamedTuple):
    """Consecutive rows of a step that attend to the first `length` entries in `pages`.

    `queries` counts the rows, and is at least one.
    """

    queries: int
    length: int
    pages: Sequence[int]
    causal: bool


Integers = NDArray[np.int64]


class Spans(NamedTuple):
    """A step's spans as arrays, so that planning makes no Python call for each."""

    queries: Integers
    lengths: Integers
    causal: NDArray[np.bool_]
    pages: Integers
    """The pages that hold each span's entries, end to end."""
    page_starts: Integers
    """Where each span's pages start in `pages`, and then where the last one's end."""

    @classmethod
    def join(
        cls,
        queries: ArrayLike,
        lengths: ArrayLike,
        causal: ArrayLike,
        pages: Sequence["array[int]"],
        page_size: int,
    ) -> "Spans":
        """Each span's `pages` may go on past its length."""
        lengths = np.asarray(lengths, np.int64)
        page_counts = (lengths + (page_size - 1)) // page_size
        page_starts = np.zeros(len(lengths) + 1, np.int64)
        page_counts.cumsum(out=page_starts[1:])

        joined = bytearray().join(pages)
        if len(joined) > page_starts[-1] * page_starts.itemsize:
            counts = page_counts.tolist()
            joined = bytearray().join(own[:n] for own, n in zip(pages, counts, strict=True))
        return cls(
            np.asarray(queries, np.int64),
            lengths,
            np.asarray(causal, np.bool_),
            np.frombuffer(joined, np.int64),
            page_starts,
        )

    @classmethod
    def of(cls, spans: Sequence[Span], page_size: int) -> "Spans":
        queries, lengths, pages, causal = zip(*spans, strict=True)
        return cls.join(queries, lengths, causal, [array("q", each) for each in pages], page_size)


class Plan(ABC):
    """A step's attention metadata, which is made on the host once for all layers.

    Running a plan reads nothing back from the device.
    """

    variant: Hashable = None
    """What, besides the shapes of its tensors, a graph that captures this plan is fixed to."""

    @abstractmethod
    def begin(self) -> Attend:
        """Returns the attention function for one pass over the layers."""

    def before_replay(self) -> None:  # noqa: B027
        """Called in place of `begin` when a graph makes the pass."""


class Backend(ABC):
    """Plans one engine's attention to one kind of context: its own, or another engine's."""

    captures_prompts = True
    """Whether spans of unequal queries can have a fixed plan."""

    @abstractmethod
    def plan(self, spans: Spans, page_size: int, stage: Stage, fixed: bool) -> Plan:
        """Plans a step.

        A `fixed` plan pads its tensors, so that their shapes seldom change while the numbers of
        rows and spans stay the same.
        """
