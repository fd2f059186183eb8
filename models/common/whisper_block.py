"""A transformer block with Whisper's tensor names, which other audio encoders have inherited."""

from torch.nn import functional as F

from streamflow.checkpoints import Weights
from streamflow.layers import EncoderBlock, EncoderNames

_NAMES = EncoderNames(
    norms=("self_attn_layer_norm", "final_layer_norm"),
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    output="self_attn.out_proj",
    mlp=("fc1", "fc2"),
)


def load_whisper_block(
    weights: Weights, width: int, heads: int, mlp_width: int, key_bias: bool = False
) -> EncoderBlock:
    return EncoderBlock(
        weights,
        _NAMES,
        width=width,
        heads=heads,
        inner=mlp_width,
        activation=F.gelu,
        key_bias=key_bias,
    )
