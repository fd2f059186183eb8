"""Attention for short sequences that need no pages.

It serves a loop inside one step, or a window that is carried as state.
"""

import torch
from torch import Tensor

from ..kernels.attention import within_pages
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
        _, sequences, capacity, *_ = entries.shape
        self._pages = entries.unbind()
        self._slots = entries.flatten(1, 2).unbind()
        slots = torch.arange(sequences * capacity, device=entries.device).view(sequences, capacity)
        self._written = slots[:, start : start + count].flatten().contiguous()
        self._attend = within_pages(sequences, count, start + count, first, entries.device)

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, window: int | None = None
    ) -> Tensor:
        store_entries(self._slots[layer], self._written, key, value)
        return self._attend(query, self._pages[layer], window, None)
