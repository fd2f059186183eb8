"""What the experts' kernels need to know of one row's routing. `kernels/routing.py` defines it.

A row has a slot for each expert that it takes: the routed ones by rank, then the shared pieces.
"""

import triton
import triton.language as tl


@triton.jit
def expert_in_slot(
    scores: tl.tensor,
    slot: tl.tensor,
    ROUTED: tl.constexpr,
    CHOSEN: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
) -> tl.tensor:
    """`scores` is the address of the row's."""
    expert = ROUTED + slot - CHOSEN
    if slot < CHOSEN:
        experts = tl.arange(0, BLOCK_EXPERTS)
        left = tl.load(scores + experts, experts < ROUTED, 0.0).to(tl.float32)
        # The result is used unchecked, so every score must rank above those that are taken.
        left = tl.where(left != left, float("inf"), tl.maximum(left, -3e38))
        left = tl.where(experts < ROUTED, left, float("-inf"))
        for _ in range(slot + 1):
            expert = tl.argmax(left, 0)
            left = tl.where(experts == expert, float("-inf"), left)
    return expert


@triton.jit
def shares_of(
    scores: tl.tensor,
    experts: tl.tensor,
    ROUTED: tl.constexpr,
    CHOSEN: tl.constexpr,
    SLOTS: tl.constexpr,
    RENORMALISE: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
) -> tl.tensor:
    """The share of each slot's expert. Slots past the last get none."""
    slots = tl.arange(0, experts.shape[0])
    own = tl.load(scores + tl.minimum(experts, ROUTED)).to(tl.float32)
    if RENORMALISE:
        rivals = tl.where(slots < CHOSEN, own, float("-inf"))
    else:
        every = tl.arange(0, BLOCK_EXPERTS)
        rivals = tl.load(scores + every, every < ROUTED, float("-inf")).to(tl.float32)
    peak = tl.max(rivals)
    routed = tl.exp(own - peak) / tl.sum(tl.exp(rivals - peak))
    return tl.where(slots < CHOSEN, routed, tl.where(slots < SLOTS, tl.sigmoid(own), 0.0))
