"""The interface that attention backends share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from torch import Tensor

BLANK_PAGE = 0
"""Always zero. It pads page lists, since a masked NaN in someone else's page would still poison the sum."""

Stage = Callable[[Tensor], Callable[[], Tensor]]
"""Takes a tensor on the host. What it returns gives the device's copy, once the step has begun."""

Attend = Callable[[Tensor, Tensor, int | None, float | None], Tensor]
"""(query [rows, heads, size], stored [pages, page_size, 2, kv_heads, size], window, scale) -> [rows, heads * size]"""


class Span(NamedTuple):
    """`queries` consecutive rows of a step, at least one, which attend to the first `length` entries in `pages`."""

    queries: int
    length: int
    pages: Sequence[int]
    causal: bool


class Plan(ABC):
    """Made on the host, once for all of a step's layers. Running it reads nothing back from the device."""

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
        """If `fixed`, its tensors are padded, so that their shapes seldom change while the rows and spans do not."""
