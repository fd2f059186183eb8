"""A weighted sum of the gated MLPs that each row has chosen."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from . import native
from .cpu import widest_vectors
from .linear import fits_in_half, from_panels, to_panels
from .rowwise import gated_silu

Mixture = Callable[[Tensor, Tensor, Tensor], Tensor]


def pack_experts(gate_up: Tensor, down: Tensor) -> Mixture:
    """From [experts, 2 * inner, width] and [experts, width, inner]: `(x, chosen, shares) -> [rows, width]`."""
    if widest_vectors().startswith("AVX") and native.takes(down) and all(map(fits_in_half, (*gate_up, *down))):
        return _half_panels(to_panels(gate_up), to_panels(down))
    return _grouped(gate_up, down)


def _half_panels(gate_up: Tensor, down: Tensor) -> Mixture:
    """On a CPU, torch makes a call for each expert, chosen or not, and reads twice the bytes."""
    (experts, _, width, _), inner = gate_up.shape, down.shape[2]

    def mix(x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        rows, each = chosen.shape
        if not (native.takes(x) and native.takes(shares) and x.shape == (rows, width)):
            return _grouped(from_panels(gate_up, 2 * inner), from_panels(down, width))(x, chosen, shares)
        out, scratch = torch.empty(rows, width), torch.empty(rows * each, 3 * inner + width)
        tensors = out, x.contiguous(), chosen.contiguous(), shares.contiguous(), scratch, gate_up, down
        native.kernels.mix(*map(Tensor.data_ptr, tensors), rows, each, experts, width, inner)
        return out

    return mix


def _grouped(gate_up: Tensor, down: Tensor) -> Mixture:
    numbers = torch.arange(len(down), device=down.device)

    def mix(x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        rows, each = chosen.shape
        experts, order = chosen.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
        hidden = gated_silu(F.grouped_mm(x.index_select(0, order // each), gate_up.mT, offs=ends))
        grouped = F.grouped_mm(hidden, down.mT, offs=ends)
        # Put back in order and summed, since adding into rows would round differently from run to run.
        outputs = torch.empty_like(grouped).index_copy_(0, order, grouped).view(rows, each, -1)
        return (outputs * shares[:, :, None]).sum(1).to(x.dtype)

    return mix
