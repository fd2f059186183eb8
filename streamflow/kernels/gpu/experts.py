"""A mixture of experts as two grouped products.

The grids depend on sizes alone, and unchosen weights are not read.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..quantized import Matrix, values_and_scales
from . import launching
from .launching import cdiv
from .quantized import load_weights

_MAX_NARROW_TILE_ROWS = 128


@triton.jit(do_not_specialize=["rows"])
def _group(
    members: tl.tensor,
    counts: tl.tensor,
    chosen: tl.tensor,
    rows: tl.tensor,
    EACH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Lists, for each expert, the places in `chosen` that name it."""
    expert = tl.program_id(0)
    count = 0
    for start in range(0, rows * EACH, BLOCK):
        pairs = start + tl.arange(0, BLOCK)
        mine = tl.load(chosen + pairs, pairs < rows * EACH, -1) == expert
        tl.store(members + expert * rows + count + tl.cumsum(mine.to(tl.int32)) - 1, pairs, mine)
        count += tl.sum(mine.to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["rows"])
def _project(
    out: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    shares: tl.tensor,
    rows: tl.tensor,
    EACH: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Projects the rows up and gates them, or given `shares`, projects that result down."""
    expert = tl.program_id(1)
    columns = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    count = tl.load(counts + expert)
    outputs = expert.to(tl.int64) * ((2 if shares is None else 1) * WIDTH) + columns[None, :]
    matrix = weights + outputs * DEPTH
    for start in range(0, count, BLOCK_M):
        places = start + tl.arange(0, BLOCK_M)
        real = places < count
        pairs = tl.load(members + expert * rows + places, real, 0).to(tl.int64)
        sources = x + (pairs // EACH if shares is None else pairs)[:, None] * DEPTH
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        up = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for offset in range(0, DEPTH, BLOCK_K):
            depth = offset + tl.arange(0, BLOCK_K)
            inputs = tl.load(
                sources + depth[None, :], real[:, None] & (depth[None, :] < DEPTH), 0.0
            )
            tile = matrix + depth[:, None]
            inside = (depth[:, None] < DEPTH) & (columns[None, :] < WIDTH)
            total = tl.dot(
                inputs, load_weights(tile, inside, inputs), total, input_precision="ieee"
            )
            if shares is None:
                up = tl.dot(
                    inputs,
                    load_weights(tile + WIDTH * DEPTH, inside, inputs),
                    up,
                    input_precision="ieee",
                )
        if scales is not None:
            total *= tl.load(scales + outputs, columns[None, :] < WIDTH, 0.0)
            if shares is None:
                up *= tl.load(scales + outputs + WIDTH, columns[None, :] < WIDTH, 0.0)
        if shares is None:
            total *= tl.sigmoid(total) * up
        else:
            total *= tl.load(shares + pairs, real, 0.0).to(tl.float32)[:, None]
        tl.store(
            out + pairs[:, None] * WIDTH + columns[None, :],
            total,
            real[:, None] & (columns[None, :] < WIDTH),
        )


def mix_experts(x: Tensor, chosen: Tensor, shares: Tensor, gate_up: Matrix, down: Matrix) -> Tensor:
    rows, per_row = chosen.shape
    down_values, _ = values_and_scales(down)
    experts, width, inner = down_values.shape
    project = _make_projector(x, chosen, experts)
    hidden = project(x.new_empty(rows * per_row, inner), x, gate_up, None)
    outputs = project(x.new_empty(rows, per_row, width), hidden, down, shares.contiguous())
    return outputs.sum(1)


def chosen_product(x: Tensor, chosen: Tensor, matrices: Tensor) -> Tensor:
    project = _make_projector(x, chosen[:, None], len(matrices))
    out = x.new_empty(len(x), matrices.shape[1])
    return project(out, x, matrices, x.new_ones(len(x)))


def _make_projector(
    x: Tensor, chosen: Tensor, experts: int
) -> Callable[[Tensor, Tensor, Matrix, Tensor | None], Tensor]:
    """Groups the rows by expert, and returns a function that launches `_project` on the groups."""
    rows, per_row = chosen.shape
    members = x.new_empty(experts, rows, dtype=torch.int32)
    counts = x.new_empty(experts, dtype=torch.int32)
    launching.launch(
        _group, (experts,), members, counts, chosen.contiguous(), rows, EACH=per_row, BLOCK=512
    )

    if rows <= _MAX_NARROW_TILE_ROWS:
        # Few rows are bound by reading weights, so narrow tiles spread each chosen expert over many
        # multiprocessors.
        block_m = 16
        block_n = 32
        depth_bytes = 256
    else:
        block_m = 64
        block_n = 64
        depth_bytes = 128
    block_k = depth_bytes // x.element_size()

    def project(out: Tensor, source: Tensor, weights: Matrix, shares: Tensor | None) -> Tensor:
        values, scales = values_and_scales(weights)
        width = out.shape[-1]
        arguments = (out, source.contiguous(), values, scales, members, counts, shares, rows)
        launching.launch(
            _project,
            (cdiv(width, block_n), experts),
            *arguments,
            DEPTH=source.shape[-1],
            WIDTH=width,
            EACH=per_row,
            BLOCK_M=block_m,
            BLOCK_N=block_n,
            BLOCK_K=block_k,
            num_stages=4,
        )
        return out

    return project
