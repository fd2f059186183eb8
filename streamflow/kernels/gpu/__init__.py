"""Triton kernels. Each stands in for the torch function of the same name, which documents it."""

from .attention import attend
from .experts import chosen_product, mix_experts
from .quantized import quantized_product
from .rowwise import (
    add_rms_norm,
    gated_silu,
    norm_and_rotate,
    rms_norm,
    rotate_halves,
    snake,
    store_entries,
    top_k,
)
from .sampling import draw_tokens

__all__ = [
    "add_rms_norm",
    "attend",
    "chosen_product",
    "draw_tokens",
    "gated_silu",
    "mix_experts",
    "norm_and_rotate",
    "quantized_product",
    "rms_norm",
    "rotate_halves",
    "snake",
    "store_entries",
    "top_k",
]
