"""Norms, rotations, activations, selections and KV writes. Arithmetic is in float32."""

from types import NotImplementedType

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import launching
from .launching import cdiv, dense_heads, next_power_of_2

_BLOCK = 1024
_MAX_TOP_K = 16
_MAX_TOP_K_WIDTH = 1024


@triton.jit
def _norm(
    out: tl.tensor,
    total: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    places = tl.program_id(0).to(tl.int64) * WIDTH + columns
    inside = columns < WIDTH
    row = tl.load(x + places, inside, 0.0).to(tl.float32)
    if residual is not None:
        rounded = (row + tl.load(residual + places, inside, 0.0).to(tl.float32)).to(
            total.dtype.element_ty
        )
        tl.store(total + places, rounded, inside)
        row = rounded.to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row) / WIDTH + eps)
    tl.store(out + places, row * tl.load(weight + columns, inside, 0.0).to(tl.float32), inside)


def _launch_norm(
    x: Tensor, total: Tensor | None, residual: Tensor | None, weight: Tensor, eps: float
) -> Tensor:
    out = x.new_empty(x.shape)
    width = x.shape[-1]
    if weight.shape != (width,) or (residual is not None and residual.shape != x.shape):
        raise ValueError(f"A norm of width {len(weight)} cannot take {list(x.shape)}.")
    rows = x.numel() // width
    arguments = (out, total, x.contiguous(), residual, weight, eps)
    launching.launch(_norm, (rows,), *arguments, WIDTH=width, BLOCK=next_power_of_2(width))
    return out


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _launch_norm(x, None, None, weight, eps)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x.new_empty(x.shape)
    return total, _launch_norm(x, total, residual.contiguous(), weight, eps)


@triton.jit
def _rotate(
    out: tl.tensor,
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
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    swapped = (columns + SIZE // 2) % SIZE
    within = columns < SIZE
    inside = (head < HEADS) & within
    start = heads + row * row_stride + head * SIZE
    x = tl.load(start + columns, inside, 0.0).to(tl.float32)
    other = tl.load(start + swapped, inside, 0.0).to(tl.float32)
    if query_weight is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1)[:, None] / SIZE + eps)
        x *= scale * _weight_of(head < QUERIES, query_weight, key_weight, columns % SIZE)
        other *= scale * _weight_of(head < QUERIES, query_weight, key_weight, swapped)
    angle = row * SIZE + columns
    rotated = x * tl.load(cos + angle, within, 0.0) + other * tl.load(sin + angle, within, 0.0)
    tl.store(out + (row * HEADS + head) * SIZE + columns, rotated, inside)


@triton.jit
def _weight_of(
    is_query: tl.tensor, query_weight: tl.tensor, key_weight: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    return tl.where(
        is_query,
        tl.load(query_weight + columns).to(tl.float32),
        tl.load(key_weight + columns).to(tl.float32),
    )


def _launch_rotation(
    heads: Tensor,
    cos: Tensor,
    sin: Tensor,
    queries: int = 0,
    query_weight: Tensor | None = None,
    key_weight: Tensor | None = None,
    eps: float = 0.0,
) -> Tensor:
    heads = dense_heads(heads)
    rows, count, size = heads.shape
    out = heads.new_empty(rows, count, size)
    block = next_power_of_2(size)
    block_heads = min(next_power_of_2(count), max(_BLOCK // block, 1))
    arguments = (out, heads, heads.stride(0), cos, sin, query_weight, key_weight, eps)
    launching.launch(
        _rotate,
        (rows, cdiv(count, block_heads)),
        *arguments,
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
    return _launch_rotation(heads, cos, sin)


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
    out = _launch_rotation(heads, cos, sin, queries, query_weight, key_weight, eps)
    return out[:, :queries], out[:, queries:]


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


@triton.jit
def _gate(out: tl.tensor, gate_up: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    start = gate_up + row * (2 * WIDTH) + columns
    gate = tl.load(start, inside, 0.0).to(tl.float32)
    up = tl.load(start + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


def gated_silu(gate_up: Tensor) -> Tensor:
    rows = len(gate_up)
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    grid = (rows, cdiv(width, _BLOCK))
    launching.launch(_gate, grid, out, gate_up.contiguous(), WIDTH=width, BLOCK=_BLOCK)
    return out


@triton.jit
def _snake(
    out: tl.tensor,
    x: tl.tensor,
    frequency: tl.tensor,
    gain: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = places < count
    channel = places % WIDTH
    values = tl.load(x + places, inside, 0.0).to(tl.float32)
    wave = tl.sin(values * tl.load(frequency + channel).to(tl.float32))
    tl.store(out + places, values + wave * wave * tl.load(gain + channel).to(tl.float32), inside)


def snake(x: Tensor, frequency: Tensor, gain: Tensor) -> Tensor | NotImplementedType:
    if not frequency.shape == gain.shape == x.shape[-1:]:
        return NotImplemented
    out = x.new_empty(x.shape)
    count = x.numel()
    arguments = (out, x.contiguous(), frequency.contiguous(), gain.contiguous(), count)
    launching.launch(_snake, (cdiv(count, _BLOCK),), *arguments, WIDTH=x.shape[-1], BLOCK=_BLOCK)
    return out


@triton.jit
def _select(
    values: tl.tensor,
    indices: tl.tensor,
    x: tl.tensor,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    free = columns < WIDTH
    scores = tl.load(x + row * WIDTH + columns, free, 0.0).to(tl.float32)
    # The indices are used unchecked, so a NaN must rank.
    scores = tl.where(scores != scores, float("inf"), scores)
    for rank in tl.static_range(COUNT):
        best = tl.max(tl.where(free, scores, float("-inf")))
        index = tl.min(tl.where(free & (scores == best), columns, WIDTH))
        free &= columns != index
        tl.store(indices + row * COUNT + rank, index)
        tl.store(values + row * COUNT + rank, tl.load(x + row * WIDTH + index))


def top_k(x: Tensor, count: int) -> tuple[Tensor, Tensor] | NotImplementedType:
    rows, width = x.shape
    if not (0 < count <= min(_MAX_TOP_K, width) and width <= _MAX_TOP_K_WIDTH):
        return NotImplemented
    values = x.new_empty(rows, count)
    indices = x.new_empty(rows, count, dtype=torch.int64)
    sizes = {"WIDTH": width, "COUNT": count, "BLOCK": next_power_of_2(width)}
    launching.launch(_select, (rows,), values, indices, x.contiguous(), **sizes, num_warps=1)
    return values, indices
