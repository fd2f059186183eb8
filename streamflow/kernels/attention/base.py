"""The interface that attention backends share."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

BLANK_PAGE = 0
"""Always zero. It pads page lists, since a masked NaN in someone else's page would still poison the
sum.
"""

Stage = Callable[[Tensor], Callable[[], Tensor]]
"""Takes a tensor on the host. What it returns gives the device's copy, once the step has begun."""

Attend = Callable[[Tensor, Tensor, int | None, float | None], Tensor]
"""(query [rows, heads, size], stored [pages, page_size, 2, kv_heads, size], window, scale) ->
[rows, heads * size]
"""


class Span(NamedTuple):
    """`queries` consecutive rows of a step, at least one, which attend to the first `length`
    entries in `pages`.
    """

    queries: int
    length: int
    pages: Sequence[int]
    causal: bool


def integers(values: Sequence[int]) -> Tensor:
    """As `torch.tensor` for at least one, and five times as quick."""
    return torch.frombuffer(array("q", values), dtype=torch.int64)


def used_pages(spans: Sequence[Span], page_size: int, each: int = 0) -> "array[int]":
    """Those that hold the spans' entries, end to end.

    With `each`, every span's are padded to so many.
    """
    joined = array("q")
    padding = array("q", [BLANK_PAGE]) * each
    for span in spans:
        count = -(-span.length // page_size)
        joined.extend(span.pages[:count])
        joined.extend(padding[count:])
    return joined


class Plan(ABC):
    """Made on the host, once for all of a step's layers.

    Running it reads nothing back from the device.
    """

    variant: Hashable = None
    """What, besides the shapes of its tensors, a graph that captures this plan is fixed to."""

    @abstractmethod
    def begin(self) -> Attend:
        """For one pass over the layers."""

    def before_replay(self) -> None:  # noqa: B027
        """Called in place of `begin` when a graph makes the pass."""


class Backend(ABC):
    """It serves one engine's attention to one kind of context: its own, or another's."""

    captures_prompts = True
    """Whether spans of unequal queries can have a fixed plan."""

    @abstractmethod
    def plan(self, spans: Sequence[Span], page_size: int, stage: Stage, fixed: bool) -> Plan:
        """If `fixed`, its tensors are padded, so that their shapes seldom change while the rows and
        spans do not.
        """
