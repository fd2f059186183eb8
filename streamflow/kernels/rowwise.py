"""Norms, activations, rotations and selections, which treat each row alone."""

import torch
from torch import Tensor
from torch.nn import functional as F

from . import native

_MOST_INSERTED = 128


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    width = x.shape[-1]
    if not (native.takes(x) and native.takes(weight) and weight.numel() == width):
        return torch.rms_norm(x, (width,), weight, eps)
    x = x.contiguous()
    out = torch.empty_like(x)
    native.kernels.rms_norm(out.data_ptr(), x.data_ptr(), weight.data_ptr(), x.numel() // width, width, eps)
    return out


def gated_silu(gate_up: Tensor) -> Tensor:
    """[rows, 2 * width] -> silu(first half) * second half."""
    rows, both = gate_up.shape
    if not (native.takes(gate_up) and gate_up.is_contiguous()):
        gate, up = gate_up.chunk(2, -1)
        return F.silu(gate).mul_(up)
    out = torch.empty(rows, both // 2)
    native.kernels.gated_silu(out.data_ptr(), gate_up.data_ptr(), rows, both // 2)
    return out


def snake(x: Tensor, frequency: Tensor, gain: Tensor) -> Tensor:
    width = x.shape[-1]
    if not (native.takes(x) and native.takes(gain) and frequency.numel() == gain.numel() == width):
        return x.addcmul((x * frequency).sin_().square_(), gain)
    x = x.contiguous()
    out = torch.empty_like(x)
    native.kernels.snake(out.data_ptr(), x.data_ptr(), frequency.data_ptr(), gain.data_ptr(), x.numel() // width, width)
    return out


def top_k(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """[rows, width] -> each row's largest values, in falling order, and their indices."""
    rows, width = x.shape
    if not (native.takes(x) and x.is_contiguous() and 0 < count <= min(width, _MOST_INSERTED)):
        return x.topk(count)
    values, indices = torch.empty(rows, count), torch.empty(rows, count, dtype=torch.int64)
    native.kernels.top_k(values.data_ptr(), indices.data_ptr(), x.data_ptr(), rows, width, count)
    return values, indices


def rotate_halves(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """heads * cos + (heads with its halves swapped) * sin. [rows, heads, size] and contiguous [rows, 1, size]."""
    rows, count, size = heads.shape
    if not ((stride := native.row_stride(heads)) and native.takes(cos) and cos.numel() == rows * size):
        return torch.addcmul(heads * cos, heads.roll(size // 2, -1), sin).to(heads.dtype)
    out = torch.empty(rows, count, size)
    native.kernels.rotate(out.data_ptr(), heads.data_ptr(), stride, cos.data_ptr(), sin.data_ptr(), rows, count, size)
    return out
