"""A weighted sum of the gated MLPs that each row has chosen."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from .rowwise import gated_silu

Mixture = Callable[[Tensor, Tensor, Tensor], Tensor]


def pack_experts(gate_up: Tensor, down: Tensor) -> Mixture:
    """From [experts, 2 * inner, width] and [experts, width, inner]: `(x, chosen, shares) -> [rows, width]`."""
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
