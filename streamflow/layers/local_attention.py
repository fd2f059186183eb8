"""Attention for short sequences that need no pages.

It serves a loop inside one step, or a window that is carried as state.
"""

import functools

import torch
from torch import Tensor

from ..kernels import choice
from ..kernels.attention import Attend, within_pages
from ..kernels.operands import Projection
from ..kernels.projection import attention_can_rotate, compare_attention, rotate_and_store
from ..kernels.rowwise import store_entries


class LocalAttention:
    """One pass of a `Decoder` over `count` new rows of every sequence, laid end to end.

    `entries` is [layers, sequences, capacity, 2, kv_heads, head_size], finite throughout. The rows
    are written to it from index `start`, and see what is before them, back to each sequence's index
    in `first` if that is given.
    """

    def __init__(
        self, entries: Tensor, start: int, count: int, first: Tensor | None = None
    ) -> None:
        self._pages = entries.unbind()
        self._slots = entries.flatten(1, 2).unbind()
        self._start = start
        self._count = count
        self._first = first

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, window: int | None = None
    ) -> Tensor:
        store_entries(self._slots[layer], self._written, key, value)
        return self._attend(query, self._pages[layer], window, None)

    def rotate_and_attend(
        self, layer: int, projection: Projection, window: int | None = None
    ) -> Tensor:
        """As `attend`, for heads that are yet to be rotated."""
        pages = self._pages[layer]
        slots = self._slots[layer]

        def in_steps() -> Tensor:
            query = rotate_and_store(projection, slots, self._written)
            return self._attend(query, pages, window, None)

        def fused() -> Tensor:
            attend = choice.triton_kernels().attend
            length = self._start + self._count
            out: Tensor = attend(projection, pages, window, None, length=length, first=self._first)
            return out

        if not (attention_can_rotate(projection, slots, self._count) and self._holds(projection)):
            return in_steps()
        if choice.active.compare:
            return compare_attention(fused, in_steps, slots, self._written)
        return fused()

    def _holds(self, projection: Projection) -> bool:
        sequences, capacity, *_ = self._pages[0].shape
        has_room = self._start + self._count <= capacity
        return has_room and len(projection.heads) == sequences * self._count

    # These two cost launches, which the kernel that also rotates does not need.

    @functools.cached_property
    def _written(self) -> Tensor:
        sequences, capacity, *_ = self._pages[0].shape
        slots = torch.arange(sequences * capacity, device=self._pages[0].device)
        by_sequence = slots.view(sequences, capacity)
        return by_sequence[:, self._start : self._start + self._count].flatten().contiguous()

    @functools.cached_property
    def _attend(self) -> Attend:
        pages = self._pages[0]
        length = self._start + self._count
        return within_pages(len(pages), self._count, length, self._first, pages.device)
