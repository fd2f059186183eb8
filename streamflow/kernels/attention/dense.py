"""Attention over keys and values that are in no pages. Tensors are [sequences, rows or entries, heads, size]."""

import torch
from torch import Tensor
from torch.nn import functional as F

from .. import native
from ..choice import fusable
from ..cpu import has_matrix_unit, has_native_bfloat16


@fusable
def attend_to_all(query: Tensor, key: Tensor, value: Tensor, real: Tensor | None) -> Tensor:
    """-> [sequences, rows, heads * size]. real: [sequences, entries], false for padding."""
    if real is None and fits_c_kernel(query, key, value):
        return attend_in_c(query, key, value, None, None)
    return attend_in_torch(query, key, value, None if real is None else real[:, None, None], None)


def attend_in_torch(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    mixed = F.scaled_dot_product_attention(
        query, key, value, mask, scale=scale, enable_gqa=query.shape[1] != key.shape[1]
    )
    return mixed.transpose(1, 2).flatten(2)


def fits_c_kernel(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if not (query.dtype is native.NARROW and native.takes(query) and has_native_bfloat16() and not has_matrix_unit()):
        return False
    (sequences, _, heads, size), (_, entries, kv_heads, _) = query.shape, key.shape
    alike = key.shape == value.shape == (sequences, entries, kv_heads, size) and key.dtype is value.dtype is query.dtype
    return alike and size % 2 == heads % kv_heads == 0 and all(native.row_stride(x[0]) for x in (query, key, value))


def attend_in_c(query: Tensor, key: Tensor, value: Tensor, runs: Tensor | None, scale: float | None) -> Tensor:
    """runs: contiguous [sequences, rows, (start, stop)], the entries that each row sees."""
    out = torch.empty(query.shape, dtype=query.dtype)
    places = [number for part in (query, key, value) for number in (part.data_ptr(), *part.stride()[:2])]
    sizes = *query.shape, *key.shape[1:3], scale or query.shape[3] ** -0.5
    native.kernels.attend_dense(out.data_ptr(), *places, 0 if runs is None else runs.data_ptr(), *sizes)
    return out.flatten(2)
