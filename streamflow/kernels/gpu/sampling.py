"""Temperature, top-k, top-p and the draw in one kernel, and the repetition penalty in another.

The first takes as many logits as fit in the registers of one multiprocessor.
"""

from types import NotImplementedType

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..sampling_constants import DRAW_STRIDE, MIN_TEMPERATURE, NO_TOKEN
from . import launching
from .launching import cdiv, next_power_of_2

_MAX_WIDTH = 8192
_PENALTY_BLOCK = 4096


@triton.jit
def _least_kept(depths: tl.tensor, weights: tl.tensor, enough: tl.tensor) -> tl.tensor:
    """The least depth down to which the weights add up to `enough`, found one bit at a time."""
    depth = 0
    for bit in range(30, -1, -1):
        short = tl.sum(tl.where(depths < depth + (1 << bit), weights, 0.0)) < enough
        depth = tl.where(short, depth + (1 << bit), depth)
    return depth


@triton.jit(do_not_specialize=["draw"])
def _draw(
    out: tl.tensor,
    logits: tl.tensor,
    token_ids: tl.tensor,
    float_params: tl.tensor,
    int_params: tl.tensor,
    draw: tl.tensor,
    MIN_TEMPERATURE: tl.constexpr,
    NO_TOKEN: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    scores = tl.load(logits + row * WIDTH + columns, inside, float("-inf")).to(tl.float32)
    ids = (
        columns
        if token_ids is None
        else tl.load(token_ids + row * WIDTH + columns, inside, 0).to(tl.int32)
    )
    temperature = tl.load(float_params + 2 * row)
    top_p = tl.load(float_params + 2 * row + 1)
    top_k = tl.load(int_params + 2 * row)
    key = tl.load(int_params + 2 * row + 1) + draw.to(tl.int64) * STRIDE
    best = tl.max(tl.where(scores != scores, float("inf"), scores))

    if temperature >= MIN_TEMPERATURE:
        scores = (scores - best) / temperature
        # Floats that are not negative sort as their bits do.
        depths = tl.abs(scores).to(tl.int32, bitcast=True)
        if top_k < WIDTH:
            scores = tl.where(
                depths <= _least_kept(depths, 1.0, top_k.to(tl.float32)), scores, float("-inf")
            )
        if top_p < 1:
            shares = tl.exp(scores)
            # The best token's share is 1, and it always stays.
            enough = tl.maximum(top_p * tl.sum(shares), 1.0)
            scores = tl.where(depths <= _least_kept(depths, shares, enough), scores, float("-inf"))
        bits = (key + ids.to(tl.int64) * 0x9E3779B9).to(tl.uint32)
        bits = (bits ^ (bits >> 16)) * 0x21F0AAAD
        bits = (bits ^ (bits >> 15)) * 0x735A2D97
        scores -= tl.log(-tl.log((((bits ^ (bits >> 15)) >> 9).to(tl.float32) + 0.5) / 2**23))
    token = tl.min(tl.where(scores == tl.max(scores), ids, 2**31 - 1))
    tl.store(out + row, tl.where(tl.abs(best) < float("inf"), token, NO_TOKEN))


def draw_tokens(
    logits: Tensor, float_params: Tensor, int_params: Tensor, candidates: int | None, draw: int
) -> Tensor | NotImplementedType:
    ids = None
    if logits.shape[1] > _MAX_WIDTH:
        if candidates is None or candidates > _MAX_WIDTH:
            return NotImplemented
        logits, ids = logits.topk(candidates, sorted=False)

    rows, width = logits.shape
    out = logits.new_empty(rows, dtype=torch.int64)
    block = next_power_of_2(width)
    arguments = (out, logits.contiguous(), ids, float_params, int_params, draw)
    launching.launch(
        _draw,
        (rows,),
        *arguments,
        MIN_TEMPERATURE=MIN_TEMPERATURE,
        NO_TOKEN=NO_TOKEN,
        STRIDE=DRAW_STRIDE,
        WIDTH=width,
        BLOCK=block,
        num_warps=min(max(block // 512, 1), 8),
    )
    return out


@triton.jit
def _penalise(
    out: tl.tensor,
    logits: tl.tensor,
    ids: tl.tensor,
    penalties: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_IDS: tl.constexpr,
) -> None:
    """Copies a block of a row, then writes over the ids that lie in that block."""
    row = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * BLOCK
    sources = logits + row * WIDTH
    targets = out + row * WIDTH
    columns = first + tl.arange(0, BLOCK)
    tl.store(targets + columns, tl.load(sources + columns, columns < WIDTH), columns < WIDTH)
    tl.debug_barrier()  # other threads write over what these have written

    penalty = tl.load(penalties + row)
    for start in range(0, count, BLOCK_IDS):
        places = start + tl.arange(0, BLOCK_IDS)
        own = tl.load(ids + row * count + places, places < count, -1)
        mine = (own >= first) & (own < tl.minimum(first + BLOCK, WIDTH))
        seen = tl.load(sources + own, mine, 0.0).to(tl.float32)
        tl.store(targets + own, tl.where(seen > 0, tl.div_rn(seen, penalty), seen * penalty), mine)


def penalise(logits: Tensor, ids: Tensor, penalty: Tensor) -> Tensor | NotImplementedType:
    rows, width = logits.shape
    if len(ids) != rows or penalty.shape != (rows, 1) or penalty.dtype is not torch.float32:
        return NotImplemented
    out = logits.new_empty(rows, width, dtype=torch.float32)
    launching.launch(
        _penalise,
        (rows, cdiv(width, _PENALTY_BLOCK)),
        *(out, logits.contiguous(), ids.contiguous(), penalty.contiguous(), ids.shape[1]),
        WIDTH=width,
        BLOCK=_PENALTY_BLOCK,
        BLOCK_IDS=1024,
    )
    return out
