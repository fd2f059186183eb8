"""SigLIP's layers."""

from typing import Any

from torch import Tensor

from streamflow.checkpoints import Weights
from streamflow.layers import MLP, EncoderBlock, LayerNorm, Linear, tanh_gelu

_EPS = 1e-6


def _block(weights: Weights, config: Any) -> EncoderBlock:
    width, attention = config.hidden_size, weights.under("self_attn")
    return EncoderBlock(
        config.num_attention_heads,
        LayerNorm.load(weights.under("layer_norm1"), width, _EPS),
        Linear.load(attention, width, dict.fromkeys(("q_proj", "k_proj", "v_proj"), width), bias=True),
        Linear.load(attention, width, {"out_proj": width}, bias=True),
        LayerNorm.load(weights.under("layer_norm2"), width, _EPS),
        MLP(weights.under("mlp"), ("fc1", "fc2"), (width, config.intermediate_size, width), tanh_gelu),
    )


class SiglipLayers:
    """From embedded patches to their final, normed states."""

    def __init__(self, weights: Weights, config: Any, layers: int) -> None:
        self._blocks = [_block(weights.under(f"encoder.layers.{layer}"), config) for layer in range(layers)]
        self._norm = LayerNorm.load(weights.under("post_layernorm"), config.hidden_size, _EPS)

    def __call__(self, x: Tensor) -> Tensor:
        for block in self._blocks:
            x = block(x)
        return self._norm(x)
