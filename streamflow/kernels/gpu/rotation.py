"""QK-norm, RoPE and KV writes. Arithmetic is in float32."""

from types import NotImplementedType

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..operands import Projection
from . import launching
from .launching import cdiv, dense_heads, next_power_of_2

_BLOCK = 1024


@triton.jit
def _tabulate(
    cos: tl.tensor,
    sin: tl.tensor,
    angles: tl.tensor,
    scale: tl.tensor,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < 2 * HALF
    angle = tl.load(angles + row * HALF + columns % HALF)
    places = row * (2 * HALF) + columns
    tl.store(cos + places, tl.cos(angle) * scale, inside)
    tl.store(sin + places, tl.sin(angle) * tl.where(columns < HALF, -scale, scale), inside)


def rotary_tables(angles: Tensor, scale: float) -> tuple[Tensor, Tensor] | NotImplementedType:
    if angles.ndim != 2 or angles.dtype is not torch.float32:
        return NotImplemented
    rows, half = angles.shape
    cos = angles.new_empty(rows, 1, 2 * half)
    sin = angles.new_empty(rows, 1, 2 * half)
    arguments = (cos, sin, angles.contiguous(), float(scale))
    launching.launch(_tabulate, (rows,), *arguments, HALF=half, BLOCK=next_power_of_2(2 * half))
    return cos, sin


@triton.jit
def load_rotated(
    starts: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Loads the heads at `starts`, [heads, 1], where `real`, and rotates each as its row says.

    With a `weight` they are normed first.
    """
    columns = tl.arange(0, BLOCK)[None, :]
    swapped = (columns + SIZE // 2) % SIZE
    inside = real & (columns < SIZE)
    x = tl.load(starts + columns, inside, 0.0).to(tl.float32)
    other = tl.load(starts + swapped, inside, 0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1)[:, None] / SIZE + eps)
        x *= scale * tl.load(weight + columns % SIZE).to(tl.float32)
        other *= scale * tl.load(weight + swapped).to(tl.float32)
    angles = rows * SIZE + columns
    return x * tl.load(cos + angles, inside, 0.0) + other * tl.load(sin + angles, inside, 0.0)


@triton.jit
def _rotate(
    out: tl.tensor,
    slots: tl.tensor,
    indices: tl.tensor,
    heads: tl.tensor,
    row_stride: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    QUERIES: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Rotates every head into `out`. Given `slots`, only the queries go there."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    real = head < HEADS
    inside = real & (columns < SIZE)
    starts = heads + row * row_stride + head * SIZE
    weight = None if query_weight is None else tl.where(head < QUERIES, query_weight, key_weight)
    rows = row + tl.zeros_like(head)
    rotated = load_rotated(starts, rows, real, cos, sin, weight, eps, SIZE, BLOCK)
    if slots is None:
        tl.store(out + (row * HEADS + head) * SIZE + columns, rotated, inside)
    else:
        tl.store(out + (row * QUERIES + head) * SIZE + columns, rotated, inside & (head < QUERIES))
        is_value = head >= (HEADS + QUERIES) // 2
        values = tl.load(starts + columns, inside & is_value, 0.0).to(tl.float32)
        entry = slots + tl.load(indices + row) * ((HEADS - QUERIES) * SIZE)
        targets = entry + (head - QUERIES) * SIZE + columns
        tl.store(targets, tl.where(is_value, values, rotated), inside & (head >= QUERIES))


def _launch_rotation(
    projection: Projection, slots: Tensor | None = None, indices: Tensor | None = None
) -> Tensor:
    _, queries, *rotation = projection
    heads = dense_heads(projection.heads)
    rows, count, size = heads.shape
    out = heads.new_empty(rows, count if slots is None else projection.queries, size)
    block = next_power_of_2(size)
    block_heads = min(next_power_of_2(count), max(_BLOCK // block, 1))
    launching.launch(
        _rotate,
        (rows, cdiv(count, block_heads)),
        *(out, slots, indices, heads, heads.stride(0)),
        *rotation,
        HEADS=count,
        QUERIES=queries,
        SIZE=size,
        BLOCK_HEADS=block_heads,
        BLOCK=block,
    )
    return out


def rotate_halves(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor | NotImplementedType:
    if cos.shape != (len(heads), 1, heads.shape[2]):
        return NotImplemented
    return _launch_rotation(Projection(heads, 0, cos, sin))


def norm_and_rotate(
    heads: Tensor,
    queries: int,
    query_weight: Tensor,
    key_weight: Tensor,
    eps: float,
    cos: Tensor,
    sin: Tensor,
) -> tuple[Tensor, Tensor] | NotImplementedType:
    if cos.shape != (len(heads), 1, heads.shape[2]):
        return NotImplemented
    out = _launch_rotation(Projection(heads, queries, cos, sin, query_weight, key_weight, eps))
    return out[:, :queries], out[:, queries:]


def rotate_and_store(projection: Projection, slots: Tensor, indices: Tensor) -> Tensor:
    return _launch_rotation(projection, slots, indices.contiguous())


@triton.jit
def _store(
    slots: tl.tensor,
    indices: tl.tensor,
    key: tl.tensor,
    key_stride: tl.tensor,
    value: tl.tensor,
    value_stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    entry = slots + tl.load(indices + row) * (2 * WIDTH) + columns
    tl.store(entry, tl.load(key + row * key_stride + columns, inside), inside)
    tl.store(entry + WIDTH, tl.load(value + row * value_stride + columns, inside), inside)


def store_entries(slots: Tensor, indices: Tensor, key: Tensor, value: Tensor) -> None:
    key = dense_heads(key)
    value = dense_heads(value)
    rows, heads, size = key.shape
    width = heads * size
    arguments = (slots, indices.contiguous(), key, key.stride(0), value, value.stride(0))
    launching.launch(_store, (rows,), *arguments, WIDTH=width, BLOCK=next_power_of_2(width))
