"""Products with the weights that each row has chosen: a weighted sum of gated MLPs, or one
matrix.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from . import native
from .choice import fusable
from .linear import pack_linear
from .panels import Panels, operand_dtype
from .quantized import Matrix, Quantization, restored, stored
from .rowwise import gated_silu

Mixture = Callable[[Tensor, Tensor, Tensor], Tensor]


def pack_experts(
    gate_up: Tensor, down: Tensor, quantization: Quantization | None = None
) -> Mixture:
    """From [experts, 2 * inner, width] and [experts, width, inner]: `(x, chosen, shares) -> [rows,
    width]`.
    """
    matrices = [stored(each, quantization) for each in (gate_up, down)]
    dtype = down.dtype
    if Panels.can_multiply(down):
        operands = operand_dtype(dtype, *matrices)
        return _in_panels(
            Panels(matrices[0], dtype, operands), Panels(matrices[1], dtype, operands), len(down)
        )
    return lambda x, chosen, shares: mix_experts(x, chosen, shares, *matrices)


def _in_panels(gate_up: Panels, down: Panels, experts: int) -> Mixture:
    """On a CPU, torch makes a call for each expert, chosen or not."""
    width = down.outputs
    inner = down.depth
    dtype = down.dtype

    @fusable
    def packed_mixture(x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        rows, each = chosen.shape
        if not (native.takes(x) and x.dtype is dtype and x.shape == (rows, width)):
            return mix_experts(x, chosen, shares, gate_up.unpacked(), down.unpacked())
        x = x.to(down.operands)
        out = torch.empty(rows, width)
        scratch = x.new_empty(rows * each, 3 * inner + width)
        tensors = out, x.contiguous(), chosen.contiguous(), shares.float().contiguous(), scratch
        sizes = rows, each, experts, width, inner, x.dtype is native.NARROW
        native.kernels.mix(
            *map(Tensor.data_ptr, tensors), *gate_up.mix_arguments, *down.mix_arguments, *sizes
        )
        return out.to(dtype)

    return packed_mixture


@fusable
def mix_experts(x: Tensor, chosen: Tensor, shares: Tensor, gate_up: Matrix, down: Matrix) -> Tensor:
    """chosen and shares: [rows, each]. No row chooses an expert twice."""
    gate_up = restored(gate_up, x.dtype)
    down = restored(down, x.dtype)
    rows, each = chosen.shape
    order, ends = _grouped(chosen, len(down))
    hidden = gated_silu(F.grouped_mm(x.index_select(0, order // each), gate_up.mT, offs=ends))
    grouped = F.grouped_mm(hidden, down.mT, offs=ends)
    # Put back in order and summed, since adding into rows would round differently from run to run.
    outputs = torch.empty_like(grouped).index_copy_(0, order, grouped).view(rows, each, -1)
    return (outputs * shares[:, :, None]).sum(1).to(x.dtype)


def pack_choices(matrices: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """From [choices, outputs, depth]: `(x, chosen) -> [rows, outputs]`."""
    products = [pack_linear(matrix) for matrix in matrices] if matrices.is_cpu else []

    def product(x: Tensor, chosen: Tensor) -> Tensor:
        if not native.takes(x):
            return chosen_product(x, chosen, matrices)
        out = x.new_empty(len(x), matrices.shape[1])
        for choice in chosen.unique().tolist():
            rows = chosen == choice
            out[rows] = products[choice](x[rows])
        return out

    return product


@fusable
def chosen_product(x: Tensor, chosen: Tensor, matrices: Tensor) -> Tensor:
    order, ends = _grouped(chosen, len(matrices))
    grouped = F.grouped_mm(x.index_select(0, order), matrices.mT, offs=ends)
    return torch.empty_like(grouped).index_copy_(0, order, grouped)


def _grouped(chosen: Tensor, choices: int) -> tuple[Tensor, Tensor]:
    """The order that sorts the choices, and where each one's run ends."""
    values, order = chosen.flatten().sort(stable=True)
    return order, torch.searchsorted(
        values, torch.arange(choices, device=chosen.device), right=True, out_int32=True
    )
