"""The pre-norm transformer decoder with grouped-query attention and a gated MLP."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from ..checkpoints import Weights
from ..engines import KVShape
from .basic import Linear, RMSNorm
from .feed_forward import Experts, ExpertsConfig, GatedMLP
from .rotary import Rotary


class Attends(Protocol):
    """A `TokenStep` or a `LocalAttention`."""

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, window: int | None = None) -> Tensor: ...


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
    experts: ExpertsConfig | None = None
    """In place of the dense MLP."""
    layer_scale: bool = False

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

    def __call__(self, x: Tensor, step: Attends, rotary: Rotary) -> Tensor:
        heads = self._qkv(x).view(x.shape[0], -1, self._size)
        query_key, value = heads.split_with_sizes((self._heads + self._kv_heads, self._kv_heads), 1)
        if self._norms:
            parts = query_key.split_with_sizes((self._heads, self._kv_heads), 1)
            query, key = (rotary(norm(part)) for norm, part in zip(self._norms, parts, strict=True))
        else:
            query, key = rotary(query_key).split_with_sizes((self._heads, self._kv_heads), 1)
        return self._output(step.attend(self._layer, query, key, value, self._window))


class _Block:
    def __init__(self, weights: Weights, config: DecoderConfig, layer: int) -> None:
        self._attention_norm = RMSNorm(weights.under("input_layernorm"), config.width, config.norm_eps)
        self._attention = _Attention(weights.under("self_attn"), config, layer)
        self._mlp_norm = RMSNorm(weights.under("post_attention_layernorm"), config.width, config.norm_eps)
        self._mlp = (
            Experts(weights.under("mlp"), config.width, config.experts)
            if config.experts
            else GatedMLP(weights.under("mlp"), config.width, config.mlp_width, config.mlp_bias)
        )
        scaled = ("self_attn", "mlp") if config.layer_scale else ()
        self._scales = [weights.take(f"{name}_layer_scale.scale", config.width) for name in scaled]

    def __call__(self, x: Tensor, step: Attends, rotary: Rotary) -> Tensor:
        if self._scales:
            x = x.addcmul(self._attention(self._attention_norm(x), step, rotary), self._scales[0])
            return x.addcmul(self._mlp(self._mlp_norm(x)), self._scales[1])
        x = self._attention(self._attention_norm(x), step, rotary).add_(x)
        return self._mlp(self._mlp_norm(x)).add_(x)


class Decoder:
    """Embedded rows [rows, width] in, final normed states out. Tensor names are those of transformers."""

    def __init__(self, weights: Weights, config: DecoderConfig) -> None:
        self._blocks = [_Block(weights.under(f"layers.{layer}"), config, layer) for layer in range(config.layers)]
        self._norm = RMSNorm(weights.under("norm"), config.width, config.norm_eps)

    def __call__(
        self, x: Tensor, step: Attends, rotary: Rotary, after_layer: Callable[[int, Tensor], Tensor] | None = None
    ) -> Tensor:
        """`after_layer` is shown each layer's index and output, and returns what the next layer reads."""
        for layer, block in enumerate(self._blocks):
            x = block(x, step, rotary)
            if after_layer:
                x = after_layer(layer, x)
        return self._norm(x)
