"""Triton kernels. Each stands in for the torch function of the same name, which documents it."""

from .attention import attend
from .convolution import causal_convolution
from .experts import routed_experts
from .grouped import chosen_product
from .products import fused_product
from .rotation import norm_and_rotate, rotary_tables, rotate_and_store, rotate_halves, store_entries
from .rowwise import add_rms_norm, embed_clamped, gated_silu, rms_norm, snake
from .sampling import draw_tokens, penalise

__all__ = [
    "add_rms_norm",
    "attend",
    "causal_convolution",
    "chosen_product",
    "draw_tokens",
    "embed_clamped",
    "fused_product",
    "gated_silu",
    "norm_and_rotate",
    "penalise",
    "rms_norm",
    "rotary_tables",
    "rotate_and_store",
    "rotate_halves",
    "routed_experts",
    "snake",
    "store_entries",
]
