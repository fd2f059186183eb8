"""The pre-norm transformer decoder with grouped-query attention and a gated MLP."""

from dataclasses import dataclass

from torch import Tensor

from ..checkpoints import Weights
from ..engines import KVShape, TokenStep
from ..kernels.rowwise import gated_silu
from .basic import Linear, RMSNorm
from .rotary import Rotary


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    norm_eps: float
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    windows: tuple[int | None, ...] = ()
    """Each layer's sliding window, if any has one."""

    @property
    def kv_shape(self) -> KVShape:
        return KVShape(self.layers, self.kv_heads, self.head_size)


class _Attention:
    def __init__(self, weights: Weights, config: DecoderConfig, layer: int) -> None:
        self._layer, self._size = layer, config.head_size
        self._heads, self._kv_heads = config.heads, config.kv_heads
        self._window = config.windows[layer] if config.windows else None
        queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
        projections = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        self._qkv = Linear.load(weights, config.width, projections, config.qkv_bias)
        self._output = Linear.load(weights, queries, {"o_proj": config.width}, config.output_bias)
        names = ("q_norm", "k_norm") if config.qk_norm else ()
        self._norms = [RMSNorm(weights.under(name), config.head_size, config.norm_eps) for name in names]

    def __call__(self, x: Tensor, step: TokenStep, rotary: Rotary) -> Tensor:
        heads = self._qkv(x).view(x.shape[0], -1, self._size)
        query_key, value = heads.split_with_sizes((self._heads + self._kv_heads, self._kv_heads), 1)
        if self._norms:
            parts = query_key.split_with_sizes((self._heads, self._kv_heads), 1)
            query, key = (rotary(norm(part)) for norm, part in zip(self._norms, parts, strict=True))
        else:
            query, key = rotary(query_key).split_with_sizes((self._heads, self._kv_heads), 1)
        return self._output(step.attend(self._layer, query, key, value, self._window))


class _GatedMLP:
    def __init__(self, weights: Weights, config: DecoderConfig) -> None:
        projections = {"gate_proj": config.mlp_width, "up_proj": config.mlp_width}
        self._gate_up = Linear.load(weights, config.width, projections, config.mlp_bias)
        self._down = Linear.load(weights, config.mlp_width, {"down_proj": config.width}, config.mlp_bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(gated_silu(self._gate_up(x)))


class _Block:
    def __init__(self, weights: Weights, config: DecoderConfig, layer: int) -> None:
        self._attention_norm = RMSNorm(weights.under("input_layernorm"), config.width, config.norm_eps)
        self._attention = _Attention(weights.under("self_attn"), config, layer)
        self._mlp_norm = RMSNorm(weights.under("post_attention_layernorm"), config.width, config.norm_eps)
        self._mlp = _GatedMLP(weights.under("mlp"), config)

    def __call__(self, x: Tensor, step: TokenStep, rotary: Rotary) -> Tensor:
        x = self._attention(self._attention_norm(x), step, rotary).add_(x)
        return self._mlp(self._mlp_norm(x)).add_(x)


class Decoder:
    """Embedded rows [rows, width] in, final normed states out. Tensor names are those of transformers."""

    def __init__(self, weights: Weights, config: DecoderConfig) -> None:
        self._blocks = [_Block(weights.under(f"layers.{layer}"), config, layer) for layer in range(config.layers)]
        self._norm = RMSNorm(weights.under("norm"), config.width, config.norm_eps)

    def __call__(self, x: Tensor, step: TokenStep, rotary: Rotary) -> Tensor:
        for block in self._blocks:
            x = block(x, step, rotary)
        return self._norm(x)
