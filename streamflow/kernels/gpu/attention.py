"""Paged attention with an online softmax.

One kernel serves prompts, and decoding with its keys split into parts.

A program takes one KV head of one span, and a tile of (row, query head) pairs, so that each key is
read once. For sequences of few rows it can also do the QK-norm, RoPE and KV write.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..operands import Projection
from . import launching
from .launching import cdiv, dense_heads, next_power_of_2
from .rotation import load_rotated

_TARGET_PROGRAMS = 256
"""Decoding splits its keys until about this many programs keep the device busy."""
_MAX_SPLITS = 32


@triton.jit(do_not_specialize=["spans", "queries", "length"])
def _attend(
    out: tl.tensor,
    log_sums: tl.tensor,
    query: tl.tensor,
    row_stride: tl.tensor,
    stored: tl.tensor,
    table: tl.tensor,
    pages: tl.tensor,
    first: tl.tensor,
    indices: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    eps: tl.tensor,
    spans: tl.tensor,
    queries: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    PAGE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_SPANS: tl.constexpr,
    BLOCK_NEW: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    if BLOCK_SPANS:
        # Span s has the tiles from (its first pair // BLOCK_M + s), which leaves enough for each
        # however they divide.
        every = tl.arange(0, BLOCK_SPANS)
        first_tiles = tl.load(table + every * 4, every < spans, 0) * GROUP // BLOCK_M + every
        span = tl.sum(((first_tiles <= tile) & (every < spans)).to(tl.int32)) - 1
        tile -= tl.load(table + span * 4) * GROUP // BLOCK_M + span
    else:
        span = tile // tl.cdiv(queries * GROUP, BLOCK_M)
        tile = tile % tl.cdiv(queries * GROUP, BLOCK_M)
    if table is None:
        first_row = span * queries
        causal = 1
    else:
        first_row = tl.load(table + span * 4)
        first_page = tl.load(table + span * 4 + 1)
        length = tl.load(table + span * 4 + 2)
        causal = tl.load(table + span * 4 + 3)
        queries = tl.load(table + span * 4 + 4) - first_row
    if tile * BLOCK_M >= queries * GROUP:
        return

    pairs = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    channels = tl.arange(0, BLOCK_D)
    row = (first_row + pairs // GROUP).to(tl.int64)
    head = kv_head * GROUP + pairs % GROUP
    real = pairs < queries * GROUP
    inside = real[:, None] & (channels < SIZE)[None, :]
    starts = query + (row * row_stride + head * SIZE)[:, None]
    if cos is None:
        asked = tl.load(starts + channels[None, :], inside, 0.0)
    else:
        asked = load_rotated(
            starts, row[:, None], real[:, None], cos, sin, query_weight, eps, SIZE, BLOCK_D
        ).to(query.dtype.element_ty)

    # Each pair sees the entries from `begins` and before `ends`.
    own = tl.minimum(length - queries + pairs // GROUP, length - 1)
    ends = tl.where(causal != 0, own + 1, length)
    begins = tl.maximum(own + 1 - WINDOW, 0) if WINDOW else tl.zeros_like(own)
    if first is not None:
        begins = tl.maximum(begins, tl.load(first + span).to(tl.int32))
    begin = tl.min(begins)
    end = tl.max(ends)
    if SPLITS > 1:
        share = tl.cdiv(end - begin, SPLITS * BLOCK_N) * BLOCK_N
        begin += split * share
        end = tl.minimum(end, begin + share)

    if cos is not None:
        # Every program that will read the new entries writes them, so none waits for another.
        if end > length - queries:
            new = tl.arange(0, BLOCK_NEW)[:, None]
            is_new = new < queries
            new_rows = (first_row + new).to(tl.int64)
            if indices is None:
                new_slots = span.to(tl.int64) * PAGE + length - queries + new
            else:
                new_slots = tl.load(indices + new_rows, is_new, 0)
            sources = query + new_rows * row_stride + (KV_HEADS * GROUP + kv_head) * SIZE
            targets = stored + (new_slots * (2 * KV_HEADS) + kv_head) * SIZE + channels[None, :]
            written = is_new & (channels < SIZE)[None, :]
            new_keys = load_rotated(
                sources, new_rows, is_new, cos, sin, key_weight, eps, SIZE, BLOCK_D
            )
            new_values = tl.load(sources + KV_HEADS * SIZE + channels[None, :], written)
            tl.store(targets, new_keys, written)
            tl.store(targets + KV_HEADS * SIZE, new_values, written)
        tl.debug_barrier()  # other threads read what these have written

    peak = tl.full((BLOCK_M,), -1e30, tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    mixed = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for start in range(begin, end, BLOCK_N):
        entries = start + tl.arange(0, BLOCK_N)
        page = (
            span
            if table is None
            else tl.load(pages + first_page + entries // PAGE, entries < end, 0)
        )
        slots = page.to(tl.int64) * PAGE + entries % PAGE
        keys = stored + ((slots * (2 * KV_HEADS) + kv_head) * SIZE)[:, None] + channels[None, :]
        present = (entries < end)[:, None] & (channels < SIZE)[None, :]
        scores = (
            tl.dot(asked, tl.trans(tl.load(keys, present, 0.0)), input_precision="ieee") * scale
        )
        visible = (entries[None, :] >= begins[:, None]) & (
            entries[None, :] < tl.minimum(ends, end)[:, None]
        )
        scores = tl.where(visible, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        shares = tl.exp2(scores - higher[:, None])
        kept = tl.exp2(peak - higher)
        peak = higher
        total = total * kept + tl.sum(shares, 1)
        values = tl.load(keys + KV_HEADS * SIZE, present, 0.0)
        mixed = tl.dot(
            shares.to(values.dtype), values, mixed * kept[:, None], input_precision="ieee"
        )

    # A part with no entries, whose peak then gives it no weight.
    total = tl.where(total == 0, 1.0, total)
    part = (row * (KV_HEADS * GROUP) + head) * SPLITS + split
    tl.store(out + part[:, None] * SIZE + channels[None, :], mixed / total[:, None], inside)
    if SPLITS > 1:
        tl.store(log_sums + part, peak + tl.log2(total), real)


@triton.jit
def _merge(
    out: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    pair = tl.program_id(0).to(tl.int64)
    channels = tl.arange(0, BLOCK_D)
    part = pair * SPLITS + tl.arange(0, SPLITS)
    sums = tl.load(log_sums + part)
    shares = tl.exp2(sums - tl.max(sums))
    values = tl.load(
        parts + part[:, None] * SIZE + channels[None, :], channels[None, :] < SIZE, 0.0
    )
    tl.store(
        out + pair * SIZE + channels,
        tl.sum(values * shares[:, None], 0) / tl.sum(shares),
        channels < SIZE,
    )


def attend(
    query: Tensor | Projection,
    stored: Tensor,
    window: int | None,
    scale: float | None,
    *,
    table: Tensor | None = None,
    pages: Tensor | None = None,
    length: int = 0,
    first: Tensor | None = None,
    indices: Tensor | None = None,
) -> Tensor:
    """Attends to the spans that the `table` and `pages` of a `TritonPlan` describe.

    Without those, each page is one causal span of `length` entries.

    Given a `Projection`, of spans that have equal rows, it first writes the keys and values: to the
    slots at `indices`, or without a table, to the end of each span.
    """
    rotation: list[object] = [None, None, None, None, 0.0]
    if isinstance(query, Projection):
        query, heads, *rotation = query
    else:
        heads = query.shape[1]
    query = dense_heads(query)
    rows, _, size = query.shape
    page_count, page_size, _, kv_heads, _ = stored.shape
    spans = page_count if table is None else len(table) - 1
    out = query.new_empty(rows, heads * size)
    if not rows:
        return out

    group = heads // kv_heads
    queries = rows // spans
    block_d = max(next_power_of_2(size), 16)
    # The tiles must fit in 100 KB of shared memory.
    entry_bytes = block_d * query.element_size()
    block_n = max(min(64, 16384 // entry_bytes), 16)

    splits = 1
    is_ragged = table is not None and rows != spans
    if is_ragged:
        block_spans = max(next_power_of_2(spans), 128)
        block_m = block_n
        tiles = rows * group // block_m + spans
    else:
        block_spans = 0
        block_m = min(max(next_power_of_2(queries * group), 16), block_n)
        tiles = spans * cdiv(queries * group, block_m)
        if table is not None:
            wanted_splits = cdiv(_TARGET_PROGRAMS, tiles * kv_heads)
            splits = min(next_power_of_2(wanted_splits), _MAX_SPLITS)

    parts = out
    log_sums = None
    if splits > 1:
        parts = out.new_empty(rows, heads, splits, size, dtype=torch.float32)
        log_sums = out.new_empty(rows, heads, splits, 1, dtype=torch.float32)

    # The kernel's softmax is in base 2.
    base_2_scale = (scale or size**-0.5) * math.log2(math.e)
    tensors = (parts, log_sums, query, query.stride(0), stored, table, pages, first, indices)
    scalars = (spans, queries, length, base_2_scale)
    launching.launch(
        _attend,
        (tiles, kv_heads, splits),
        *tensors,
        *rotation,
        *scalars,
        WINDOW=window or 0,
        PAGE=page_size,
        KV_HEADS=kv_heads,
        GROUP=group,
        SIZE=size,
        BLOCK_SPANS=block_spans,
        BLOCK_NEW=0 if rotation[0] is None else next_power_of_2(queries),
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_D=block_d,
        SPLITS=splits,
        num_stages=2,
    )
    if splits > 1:
        launching.launch(
            _merge, (rows * heads,), out, parts, log_sums, SIZE=size, SPLITS=splits, BLOCK_D=block_d
        )
    return out
