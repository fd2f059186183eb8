"""Norms, activations and lookups. Arithmetic is in float32."""

from types import NotImplementedType

import triton
import triton.language as tl
from torch import Tensor

from . import launching
from .launching import cdiv, next_power_of_2

_BLOCK = 1024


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
def _embed(
    out: tl.tensor, table: tl.tensor, ids: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = table + tl.maximum(tl.load(ids + row), 0) * WIDTH
    tl.store(
        out + row * WIDTH + columns, tl.load(source + columns, columns < WIDTH), columns < WIDTH
    )


def embed_clamped(ids: Tensor, table: Tensor) -> Tensor:
    width = table.shape[1]
    out = table.new_empty(*ids.shape, width)
    grid = (ids.numel(), cdiv(width, _BLOCK))
    launching.launch(_embed, grid, out, table, ids.contiguous(), WIDTH=width, BLOCK=_BLOCK)
    return out
