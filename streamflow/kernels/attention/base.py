"""The interface that attention backends share."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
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


def int64_tensor(values: Sequence[int]) -> Tensor:
    """Does what `torch.tensor` does, five times as fast. `values` must not be empty."""
    return torch.frombuffer(array("q", values), dtype=torch.int64)


def used_pages(spans: Sequence[Span], page_size: int, pad_to: int = 0) -> "array[int]":
    """Lists the pages that hold the spans' entries, with each span's padded to `pad_to` pages."""
    joined = array("q")
    padding = array("q", [BLANK_PAGE]) * pad_to
    for span in spans:
        count = -(-span.length // page_size)
        joined.extend(span.pages[:count])
        joined.extend(padding[count:])
    return joined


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
    def plan(self, spans: Sequence[Span], page_size: int, stage: Stage, fixed: bool) -> Plan:
        """Plans a step.

        A `fixed` plan pads its tensors, so that their shapes seldom change while the numbers of
        rows and spans stay the same.
        """
