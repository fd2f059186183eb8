"""The call of the C kernel that attends straight from pages.

`_flash.h` says why no batch or chunk changes a result.
"""

import torch
from torch import Tensor

from .. import native

_LARGEST_HEAD = 512


def fits(query: Tensor, entries: Tensor) -> bool:
    """Whether it takes [rows, heads, size] queries, and keys or values that end in [kv_heads,
    size].
    """
    if not (native.row_stride(query) and entries.dtype is query.dtype):
        return False
    _, heads, size = query.shape
    *_, kv_heads, entry_size = entries.shape
    return (
        size == entry_size <= _LARGEST_HEAD
        and heads % kv_heads == 0
        and entries.stride()[-2:] == (size, 1)
    )


class Sequences:
    """Each has `rows` rows, which are its last entries, and cannot see those before its `first`.

    pages: [sequences, pages each]; the others: [sequences].
    """

    def __init__(
        self, rows: int, pages: Tensor, lengths: Tensor, causal: Tensor, first: Tensor | None
    ) -> None:
        self._rows = rows
        self._count, self._pages_each = pages.shape
        first = None if first is None else first.long()
        self._tables = [
            None if each is None else each.contiguous() for each in (pages, lengths, causal, first)
        ]
        self._addresses = tuple(0 if each is None else each.data_ptr() for each in self._tables)

    def attend(
        self, query: Tensor, keys: Tensor, values: int, window: int | None, scale: float | None
    ) -> Tensor:
        """keys: [pages, page_size, ..., kv_heads, size].

        `values` is the address of those, with the same strides.
        """
        rows, heads, size = query.shape
        if rows != self._count * self._rows:
            raise ValueError(
                f"Attention was planned for {self._count * self._rows} rows, and was given {rows}."
            )
        _, page_size, *_, kv_heads, _ = keys.shape
        out = torch.empty(rows, heads * size, dtype=query.dtype)
        native.kernels.attend(
            out.data_ptr(),
            (query.data_ptr(), query.stride(0)),
            (keys.data_ptr(), values, *keys.stride()[:2]),
            self._addresses,
            (
                self._count,
                self._rows,
                heads,
                kv_heads,
                size,
                self._pages_each,
                page_size,
                window or 0,
            ),
            scale or size**-0.5,
            query.dtype is native.NARROW,
        )
        return out
