"""A whole mixture-of-experts layer after its router's product, as a GPU runs it.

A shared expert is cut along its inner channels into more experts, which every row chooses.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from .choice import fusable
from .experts import mix_experts
from .fusion import after_product, before_product
from .operands import ExpertStack, Fusion


def stack_shared(
    gate_up: Tensor, down: Tensor, shared_gate_up: Tensor, shared_down: Tensor
) -> tuple[Tensor, Tensor]:
    """Appends a shared expert of [2, channels, width] and [width, channels] to the routed ones.

    Its last piece is padded with channels of zeros.
    """
    _, width, inner = down.shape
    padding = -shared_down.shape[1] % inner
    shared_gate_up = F.pad(shared_gate_up, (0, 0, 0, padding))
    shared_down = F.pad(shared_down, (0, padding))
    gate_up_pieces = shared_gate_up.view(2, -1, inner, width).transpose(0, 1).flatten(1, 2)
    down_pieces = shared_down.view(width, -1, inner).transpose(0, 1)
    return torch.cat((gate_up, gate_up_pieces)), torch.cat((down, down_pieces))


def route(scores: Tensor, stack: ExpertStack) -> tuple[Tensor, Tensor]:
    """Returns each row's experts and their shares. Of equal scores the first wins.

    `scores` has a column for each routed expert, and then the shared expert's gate.
    """
    routed_scores = scores[:, : stack.routed].float()
    order = routed_scores.argsort(dim=-1, descending=True, stable=True)
    chosen = order[:, : stack.chosen]
    if stack.renormalise:
        shares = routed_scores.gather(1, chosen).softmax(-1)
    else:
        shares = routed_scores.softmax(-1).gather(1, chosen)
    if not stack.shared:
        return chosen, shares

    pieces = torch.arange(stack.routed, stack.routed + stack.shared, device=scores.device)
    gate = scores[:, stack.routed, None].float().sigmoid()
    chosen = torch.cat((chosen, pieces.expand(len(scores), -1)), 1)
    return chosen, torch.cat((shares, gate.expand(-1, stack.shared)), 1)


@fusable
def routed_experts(
    x: Tensor, scores: Tensor, stack: ExpertStack, fusion: Fusion, in_fp8: bool
) -> Tensor:
    """Mixes each row's best experts. `fusion` may have a norm and a residual."""
    chosen, shares = route(scores, stack)
    x = before_product(x, fusion)
    mixed = mix_experts(x, chosen, shares, stack.gate_up, stack.down, in_fp8)
    return after_product(mixed, fusion)
