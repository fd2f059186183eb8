"""A transformer block under the tensor names of Whisper, from which other audio encoders descend."""

from torch.nn import functional as F

from streamflow.checkpoints import Weights
from streamflow.layers import MLP, EncoderBlock, LayerNorm, Linear


def load_whisper_block(
    weights: Weights, width: int, heads: int, mlp_width: int, key_bias: bool = False
) -> EncoderBlock:
    projections = dict.fromkeys(("q_proj", "k_proj", "v_proj"), width)
    return EncoderBlock(
        heads,
        LayerNorm.load(weights.under("self_attn_layer_norm"), width),
        Linear.load(weights.under("self_attn"), width, projections, bias=key_bias or ("q_proj", "v_proj")),
        Linear.load(weights, width, {"self_attn.out_proj": width}, bias=True),
        LayerNorm.load(weights.under("final_layer_norm"), width),
        MLP(weights, ("fc1", "fc2"), (width, mlp_width, width), F.gelu),
    )
