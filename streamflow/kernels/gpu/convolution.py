"""A streaming convolution as a product whose rows are windows of the input.

One launch reads the tail where it lies, adds the residual, applies the snake and writes the next
tail. The first programs of a launch make the outputs, and the rest copy the tail.
"""

from types import NotImplementedType

import triton
import triton.language as tl
from torch import Tensor

from ..operands import CausalFilter
from . import launching, tiles
from .launching import cdiv, next_power_of_2
from .tiles import Tile

# Tiles of (steps, outputs). The larger read less for each product.
_SHAPES = ((128, 64), (64, 64), (64, 32), (32, 32), (16, 32), (16, 16))


@triton.jit
def _inputs_at(
    x: tl.tensor,
    tail: tl.tensor,
    tail_stride: tl.tensor,
    stream: tl.tensor,
    step: tl.tensor,
    steps: tl.tensor,
    CHANNELS: tl.constexpr,
    TAIL: tl.constexpr,
) -> tl.tensor:
    """The address of each stream's input at its `step`. Negative steps are in the tail."""
    starts = x + (stream * steps + step) * CHANNELS
    if TAIL:
        starts = tl.where(step < 0, tail + stream * tail_stride + (TAIL + step) * CHANNELS, starts)
    return starts


@triton.jit
def _squared_sine(angles: tl.tensor) -> tl.tensor:
    """Has a fifth of the instructions of the library's sine, and no branch for huge angles."""
    # The square's period is pi, which is subtracted in parts whose products are exact.
    turns = tl.floor(angles * 0.3183098861837907 + 0.5)
    x = angles - turns * 3.140625
    x -= turns * 9.67502593994140625e-4
    x -= turns * 1.509957990978376432e-7
    # Taylor's series to the 13th power is within 1e-9 of the sine up to pi / 2.
    square = x * x
    series = 1.0 - square * (1 / 156)
    for power in tl.static_range(11, 1, -2):
        series = 1.0 - square * (1 / (power * (power - 1))) * series
    return tl.minimum(square * series * series, 1.0)


@triton.jit(do_not_specialize=["streams", "steps"])
def _convolve(
    out: tl.tensor,
    sums: tl.tensor,
    next_tail: tl.tensor,
    x: tl.tensor,
    tail: tl.tensor,
    tail_stride: tl.tensor,
    started: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    frequency: tl.tensor,
    gain: tl.tensor,
    streams: tl.tensor,
    steps: tl.tensor,
    CHANNELS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    UPSAMPLING: tl.constexpr,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    LAG: tl.constexpr,
    DEPTHWISE: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    TAIL: tl.constexpr = (TAPS - 1) * DILATION
    COLUMN_TILES: tl.constexpr = (OUTPUTS + BLOCK_N - 1) // BLOCK_N
    program = tl.program_id(0)
    if TAIL:
        tail_row = program - tl.cdiv(streams * steps, BLOCK_M) * COLUMN_TILES
        if tail_row >= 0:
            owner = (tail_row // TAIL).to(tl.int64)
            kept = steps - TAIL + tail_row % TAIL
            source = _inputs_at(x, tail, tail_stride, owner, kept, steps, CHANNELS, TAIL)
            counts = (kept < 0) | (kept >= LAG) | (tl.load(started + owner) != 0)
            every = tl.arange(0, BLOCK_CHANNELS)
            copied = tl.load(source + every, counts & (every < CHANNELS), 0.0)
            tl.store(next_tail + tail_row * CHANNELS + every, copied, every < CHANNELS)
            return

    # Neighbouring programs share their inputs, which then come from the cache.
    rows = (program // COLUMN_TILES) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = (program % COLUMN_TILES) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    real = rows < streams * steps
    stream = (rows // steps).to(tl.int64)
    first_step = rows % steps - TAIL
    lag = tl.where(tl.load(started + stream, real, 1) != 0, 0, LAG)

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    RUNS: tl.constexpr = 1 if DEPTHWISE else (CHANNELS + BLOCK_K - 1) // BLOCK_K
    for turn in range(TAPS * RUNS):
        tap = turn // RUNS
        step = first_step + tap * DILATION
        starts = _inputs_at(x, tail, tail_stride, stream, step, steps, CHANNELS, TAIL)
        present = real & ((step < 0) | (step >= lag))
        if DEPTHWISE:
            inputs = tl.load(starts + columns, present & (columns < OUTPUTS), 0.0)
            factors = tl.load(weights + columns * TAPS + tap, columns < OUTPUTS, 0.0)
            total += inputs.to(tl.float32) * factors.to(tl.float32)
        else:
            depth = turn % RUNS * BLOCK_K + tl.arange(0, BLOCK_K)
            inputs = tl.load(starts + depth[None, :], present & (depth[None, :] < CHANNELS), 0.0)
            factors = tl.load(
                weights + (columns * TAPS + tap) * CHANNELS + depth[:, None],
                (columns < OUTPUTS) & (depth[:, None] < CHANNELS),
                0.0,
            )
            # Three TF32 products, of the operands' leading and trailing bits, equal a float32 one.
            total = tl.dot(inputs, factors, total, input_precision="tf32x3")

    places = rows.to(tl.int64) * OUTPUTS + columns
    inside = real & (columns < OUTPUTS)
    total += tl.load(bias + columns, columns < OUTPUTS, 0.0).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + places, inside, 0.0).to(tl.float32)
    if sums is not None:
        tl.store(sums + places, total, inside)
    if frequency is not None:
        channel = columns % (OUTPUTS // UPSAMPLING)
        wave = _squared_sine(total * tl.load(frequency + channel).to(tl.float32))
        total += wave * tl.load(gain + channel).to(tl.float32)
    tl.store(out + places, total, inside)


def causal_convolution(
    x: Tensor, tail: Tensor, started: Tensor, residual: Tensor | None, layer: CausalFilter
) -> tuple[Tensor, ...] | NotImplementedType:
    assert layer.weight is not None
    streams, steps, channels = x.shape
    outputs, taps, group_channels = layer.weight.shape
    length = (taps - 1) * layer.dilation
    shape = (streams, steps * layer.upsampling, outputs // layer.upsampling)
    depthwise = group_channels == 1 and outputs == channels
    fits = (
        (depthwise or group_channels == channels)
        and x.dtype is tail.dtype is layer.weight.dtype
        and tail.shape == (streams, length, channels)
        and tail[:1].is_contiguous()
        and started.shape == (streams,)
        and (residual is None or residual.shape == shape)
        and all(part.shape == shape[2:] for part in layer.snake or ())
    )
    if not fits:
        return NotImplemented

    out = x.new_empty(shape)
    sums = x.new_empty(shape) if layer.snake and layer.keeps_sum else None
    next_tail = x.new_empty(tail.shape)
    rows = streams * steps
    tile = Tile(4, 128, 1) if depthwise else _choose_tile(x, rows, outputs)
    launching.launch(
        _convolve,
        (cdiv(rows, tile.m) * cdiv(outputs, tile.n) + streams * length,),
        *(out, sums, next_tail),
        *(x.contiguous(), tail, tail.stride(0), started.contiguous()),
        *(layer.weight, layer.bias),
        None if residual is None else residual.contiguous(),
        *(layer.snake or (None, None)),
        *(streams, steps),
        CHANNELS=channels,
        OUTPUTS=outputs,
        UPSAMPLING=layer.upsampling,
        TAPS=taps,
        DILATION=layer.dilation,
        LAG=layer.lag if length else 0,
        DEPTHWISE=depthwise,
        BLOCK_CHANNELS=next_power_of_2(channels),
        **tile.constants(),
    )
    return (next_tail, out) if sums is None else (next_tail, out, sums)


def _choose_tile(x: Tensor, rows: int, outputs: int) -> Tile:
    m, n = tiles.first_that_fills(_SHAPES, rows, outputs)
    # Halving the tile is better than a last one that is half empty.
    while n > 16 and 0 < outputs % n <= n // 2:
        n //= 2
    tile = tiles.dot_tile(m, n, x, x)
    channels = x.shape[2]
    depth = min(tile.k, max(channels & -channels, 32))
    # Float32 has two sets of sums and of operands, which would overflow four warps' registers.
    return tile._replace(k=depth, warps=8 if m == 128 else 4)
