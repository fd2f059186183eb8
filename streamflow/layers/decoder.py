"""The pre-norm transformer decoder with grouped-query attention and a gated MLP."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from ..checkpoints import Weights
from ..engines import KVShape
from ..kernels.collectives import share_slicer
from .basic import Linear, RMSNorm
from .feed_forward import Experts, ExpertsConfig, GatedMLP
from .rotary import Rotary


class SupportsAttend(Protocol):
    """A `TokenStep` or a `LocalAttention`."""

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, window: int | None = None
    ) -> Tensor: ...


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
    """If set, a mixture of experts takes the place of the dense MLP."""
    layer_scale: bool = False

    @property
    def kv_shape(self) -> KVShape:
        return KVShape(self.layers, self.kv_heads, self.head_size)


class Attention:
    """The projections around grouped-query attention, for this rank's heads."""

    def __init__(self, weights: Weights, config: DecoderConfig) -> None:
        own_heads = weights.shard.of(config.heads, "attention heads")
        own_kv_heads = config.kv_shape._heads_of(weights.shard)
        self._head_size = config.head_size
        self._heads = len(own_heads)
        self._kv_heads = len(own_kv_heads)

        query_width = config.heads * config.head_size
        kv_width = config.kv_heads * config.head_size
        projections = {"q_proj": query_width, "k_proj": kv_width, "v_proj": kv_width}
        query_part = share_slicer(own_heads, config.heads)
        kv_part = share_slicer(own_kv_heads, config.kv_heads)
        parts = [query_part, kv_part, kv_part]
        self._qkv = Linear.load(weights, config.width, projections, config.qkv_bias, parts)
        self.output = Linear.by_rows(
            weights, query_width, "o_proj", config.width, config.output_bias
        )

        norm_names = ("q_norm", "k_norm") if config.qk_norm else ()
        self._norms = [weights.take(f"{name}.weight", config.head_size) for name in norm_names]
        self._eps = config.norm_eps

    def project(self, x: Tensor, rotary: Rotary) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the queries, keys and values, each [rows, heads, head_size]."""
        heads = self._qkv(x).view(x.shape[0], -1, self._head_size)
        query_key, value = heads.split_with_sizes((self._heads + self._kv_heads, self._kv_heads), 1)
        if self._norms:
            query, key = rotary.after_norms(query_key, self._heads, self._norms, self._eps)
        else:
            query, key = rotary(query_key).split_with_sizes((self._heads, self._kv_heads), 1)
        return query, key, value


class _Block:
    """One layer, split around the attention call, which belongs to the engine's step."""

    def __init__(self, weights: Weights, config: DecoderConfig, layer: int) -> None:
        width = config.width
        eps = config.norm_eps
        self._attention_norm = RMSNorm(weights.under("input_layernorm"), width, eps)
        self._attention = Attention(weights.under("self_attn"), config)
        self.window = config.windows[layer] if config.windows else None

        self._mlp_norm = RMSNorm(weights.under("post_attention_layernorm"), width, eps)
        self._mlp: Experts | GatedMLP
        if config.experts:
            self._mlp = Experts(weights.under("mlp"), width, config.experts)
        else:
            self._mlp = GatedMLP(weights.under("mlp"), width, config.mlp_width, config.mlp_bias)

        scaled = ("self_attn", "mlp") if config.layer_scale else ()
        self._scales = [weights.take(f"{name}_layer_scale.scale", width) for name in scaled]

    def before_attention(self, x: Tensor, rotary: Rotary) -> tuple[Tensor, Tensor, Tensor]:
        return self._attention.project(self._attention_norm(x), rotary)

    def after_attention(self, x: Tensor, attended: Tensor) -> Tensor:
        if self._scales:
            x = x.addcmul(self._attention.output(attended), self._scales[0])
            return x.addcmul(self._mlp(self._mlp_norm(x)), self._scales[1])
        x, normed = self._mlp_norm.of_sum(self._attention.output(attended), x)
        return self._mlp(normed).add_(x)


class Decoder:
    """A stack of layers that takes embedded rows [rows, width], and gives final normed states.

    Tensor names are those of transformers.
    """

    def __init__(self, weights: Weights, config: DecoderConfig) -> None:
        self._blocks = [
            _Block(weights.under(f"layers.{layer}"), config, layer)
            for layer in range(config.layers)
        ]
        self._norm = RMSNorm(weights.under("norm"), config.width, config.norm_eps)

    def __call__(
        self,
        x: Tensor,
        step: SupportsAttend,
        rotary: Rotary,
        after_layer: Callable[[int, Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Runs every layer.

        `after_layer` is given each layer's index and output, and returns what the next layer reads.
        """
        for layer, block in enumerate(self._blocks):
            attended = step.attend(layer, *block.before_attention(x, rotary), block.window)
            x = block.after_attention(x, attended)
            del attended  # or it would add to the next layer's peak memory
            if after_layer:
                x = after_layer(layer, x)
        return self._norm(x)

    def mixed_with(
        self,
        other: "Decoder",
        rows: Tensor,
        theirs: Tensor,
        x: Tensor,
        step: SupportsAttend,
        rotary: Rotary,
    ) -> Tensor:
        """Runs a mixture of transformers, in which a few `rows` take the weights of `other`.

        `theirs` holds those rows' embeddings. All rows attend together. What `x` and the result
        have at those rows means nothing.
        """
        their_rotary = rotary.of_rows(rows)
        for layer, (block, their_block) in enumerate(zip(self._blocks, other._blocks, strict=True)):
            qkv = block.before_attention(x, rotary)
            their_qkv = their_block.before_attention(theirs, their_rotary)
            for heads, their_heads in zip(qkv, their_qkv, strict=True):
                heads.index_copy_(0, rows, their_heads)
            attended = step.attend(layer, *qkv, block.window)
            x = block.after_attention(x, attended)
            theirs = their_block.after_attention(theirs, attended[rows])
        return self._norm(x)
