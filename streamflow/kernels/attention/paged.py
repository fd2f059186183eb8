"""Calls the C kernel that attends straight from pages.

`csrc/flash.h` says why no batch or chunk changes a result.
"""

import torch
from torch import Tensor

from .. import native

_MAX_HEAD_SIZE = 512


def supports(query: Tensor, entries: Tensor) -> bool:
    """Whether the kernel can read these queries, and these keys or values.

    `query` is [rows, heads, size], and `entries` is [..., kv_heads, size].
    """
    if not (native.row_stride(query) and entries.dtype is query.dtype):
        return False
    _, heads, size = query.shape
    *_, kv_heads, entry_size = entries.shape
    return (
        size == entry_size <= _MAX_HEAD_SIZE
        and heads % kv_heads == 0
        and entries.stride()[-2:] == (size, 1)
    )


class Sequences:
    """Owns the tables that the kernel reads for a batch of sequences, and keeps them alive.

    Each sequence has `rows` queries, which are its last entries. They cannot see the entries before
    its index in `first`. `pages` is [sequences, pages each], and the other tables are [sequences].
    """

    def __init__(
        self, rows: int, pages: Tensor, lengths: Tensor, causal: Tensor, first: Tensor | None
    ) -> None:
        self._rows = rows
        self._count, self._pages_each = pages.shape
        if first is not None:
            first = first.long()
        tables = (pages, lengths, causal, first)
        self._tables = [None if table is None else table.contiguous() for table in tables]
        self._addresses = tuple(0 if table is None else table.data_ptr() for table in self._tables)

    def attend(
        self,
        query: Tensor,
        keys: Tensor,
        values_address: int,
        window: int | None,
        scale: float | None,
    ) -> Tensor:
        """Attends to `keys` [pages, page_size, ..., kv_heads, size] and values laid out alike."""
        rows, heads, size = query.shape
        planned_rows = self._count * self._rows
        if rows != planned_rows:
            raise ValueError(
                f"Attention was planned for {planned_rows} rows, and was given {rows}."
            )

        _, page_size, *_, kv_heads, _ = keys.shape
        sizes = (
            self._count,
            self._rows,
            heads,
            kv_heads,
            size,
            self._pages_each,
            page_size,
            window or 0,
        )
        out = torch.empty(rows, heads * size, dtype=query.dtype)
        native.kernels.attend(
            out.data_ptr(),
            (query.data_ptr(), query.stride(0)),
            (keys.data_ptr(), values_address, *keys.stride()[:2]),
            self._addresses,
            sizes,
            scale or size**-0.5,
            query.dtype is native.BF16,
        )
        return out
