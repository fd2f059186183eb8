"""Attention over keys and values that are in no pages.

Tensors are [sequences, rows or entries, heads, size].
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import native
from ..choice import fusable
from ..cpu import has_native_bfloat16
from . import paged


@fusable
def attend_to_all(query: Tensor, key: Tensor, value: Tensor, real: Tensor | None) -> Tensor:
    """-> [sequences, rows, heads * size]. real: [sequences, entries], false for padding."""
    alike = key.shape == value.shape and len(query) == len(key)
    if not (alike and paged.fits(query[0], key) and paged.fits(query[0], value)):
        return attend_in_torch(
            query, key, value, None if real is None else real[:, None, None], None
        )
    if real is None:
        return _attend_in_c(query, key, value)
    # Without its padding, a sequence has the same sums however long the others are.
    sequences = zip(query, key, value, real, strict=True)
    return torch.cat(
        [_attend_in_c(q[None], k[None, kept], v[None, kept]) for q, k, v, kept in sequences]
    )


def attend_in_torch(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None
) -> Tensor:
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    mixed = F.scaled_dot_product_attention(
        query, key, value, mask, scale=scale, enable_gqa=query.shape[1] != key.shape[1]
    )
    return mixed.transpose(1, 2).flatten(2)


def _attend_in_c(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    count, rows, heads, size = query.shape
    entries = key.shape[1]
    if not entries:
        return query.new_zeros(count, rows, heads * size)
    if query.dtype is native.NARROW and size % 2 == 0 and has_native_bfloat16():
        out = torch.empty(count, rows, heads * size, dtype=query.dtype)
        places = [
            number
            for part in (query, key, value)
            for number in (part.data_ptr(), *part.stride()[:2])
        ]
        native.kernels.attend_dense(
            out.data_ptr(), *places, *query.shape, entries, key.shape[2], size**-0.5
        )
        return out
    if key.stride() != value.stride():
        key = key.contiguous()
        value = value.contiguous()
    one_page_each = torch.arange(count)[:, None]
    lengths = torch.full((count,), entries)
    causal = torch.zeros(count, dtype=torch.bool)
    sequences = paged.Sequences(rows, one_page_each, lengths, causal, None)
    return sequences.attend(query.flatten(0, 1), key, value.data_ptr(), None, None).view(
        count, rows, -1
    )
