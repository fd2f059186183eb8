"""Attention over keys and values that are not paged.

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
    """Attends with no causal mask, and returns [sequences, rows, heads * size].

    `real` is [sequences, entries], and false for padding.
    """
    shapes_match = key.shape == value.shape and len(query) == len(key)
    if not (shapes_match and paged.supports(query[0], key) and paged.supports(query[0], value)):
        mask = None if real is None else real[:, None, None]
        return attend_in_torch(query, key, value, mask, None)
    if real is None:
        return _attend_in_c(query, key, value)

    # Without its padding, a sequence has the same sums however long the others are.
    outputs = [
        _attend_in_c(q[None], k[None, kept], v[None, kept])
        for q, k, v, kept in zip(query, key, value, real, strict=True)
    ]
    return torch.cat(outputs)


def attend_in_torch(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None
) -> Tensor:
    query = query.transpose(1, 2)
    key = key.transpose(1, 2)
    value = value.transpose(1, 2)
    mixed = F.scaled_dot_product_attention(
        query, key, value, mask, scale=scale, enable_gqa=query.shape[1] != key.shape[1]
    )
    return mixed.transpose(1, 2).flatten(2)


def _attend_in_c(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    count, rows, heads, size = query.shape
    entries = key.shape[1]
    if not entries:
        return query.new_zeros(count, rows, heads * size)
    if query.dtype is native.BF16 and size % 2 == 0 and has_native_bfloat16():
        return _attend_by_dense_kernel(query, key, value)
    return _attend_by_paged_kernel(query, key, value)


def _attend_by_dense_kernel(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    count, rows, heads, size = query.shape
    _, entries, kv_heads, _ = key.shape
    out = torch.empty(count, rows, heads * size, dtype=query.dtype)
    layouts: list[int] = []
    for tensor in (query, key, value):
        layouts += (tensor.data_ptr(), *tensor.stride()[:2])
    native.kernels.attend_dense(
        out.data_ptr(), *layouts, count, rows, heads, size, entries, kv_heads, size**-0.5
    )
    return out


def _attend_by_paged_kernel(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Treats each sequence as one page."""
    count, rows, _, _ = query.shape
    if key.stride() != value.stride():
        key = key.contiguous()
        value = value.contiguous()
    pages = torch.arange(count)[:, None]
    lengths = torch.full((count,), key.shape[1])
    causal = torch.zeros(count, dtype=torch.bool)
    sequences = paged.Sequences(rows, pages, lengths, causal, None)
    out = sequences.attend(query.flatten(0, 1), key, value.data_ptr(), None, None)
    return out.view(count, rows, -1)
