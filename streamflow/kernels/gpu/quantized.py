"""A product that reads eight-bit weights and widens them in registers."""

from types import NotImplementedType

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..quantized import Quantized
from . import launching
from .launching import cdiv

_MAX_ROWS = 128
"""More rows are bound by arithmetic, and cuBLAS on a widened copy is better at that."""


@triton.jit
def load_weights(addresses: tl.tensor, inside: tl.tensor, like: tl.tensor) -> tl.tensor:
    values = tl.load(addresses, inside, 0)
    if values.dtype == tl.uint8:
        # FP8's bits, moved to their places in a float16, are its value over 256. Cards before sm_89
        # have no FP8 type.
        bits = values.to(tl.uint16)
        values = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.uint16).to(
            tl.float16, bitcast=True
        ) * 256.0
    elif values.dtype == tl.int8:
        values = values.to(tl.float32)
    return values.to(like.dtype)


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    out: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    own = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for offset in range(0, DEPTH, BLOCK_K):
        depth = offset + tl.arange(0, BLOCK_K)
        inputs = tl.load(
            x + own * DEPTH + depth[None, :], (own < rows) & (depth[None, :] < DEPTH), 0.0
        )
        tile = weights + columns * DEPTH + depth[:, None]
        inside = (depth[:, None] < DEPTH) & (columns < WIDTH)
        total = tl.dot(inputs, load_weights(tile, inside, inputs), total, input_precision="ieee")
    total *= tl.load(scales + columns, columns < WIDTH, 0.0)
    if bias is not None:
        total += tl.load(bias + columns, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(out + own * WIDTH + columns, total, (own < rows) & (columns < WIDTH))


def quantized_product(
    x: Tensor, matrix: Quantized, bias: Tensor | None
) -> Tensor | NotImplementedType:
    width, depth = matrix.values.shape
    rows = x.shape[:-1].numel()
    if rows > _MAX_ROWS or x.shape[-1] != depth:
        return NotImplemented

    out = x.new_empty(*x.shape[:-1], width)
    block_m = 16
    block_n = 32
    block_k = 128 if x.dtype is torch.float32 else 256
    grid = (cdiv(rows, block_m), cdiv(width, block_n))
    arguments = (out, x.contiguous(), matrix.values, matrix.scales, bias, rows)
    launching.launch(
        _multiply,
        grid,
        *arguments,
        DEPTH=depth,
        WIDTH=width,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        num_stages=4,
    )
    return out
