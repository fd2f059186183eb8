"""The pre-norm transformer block whose rows all see each other."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ..checkpoints import Weights
from ..engines import TokenStep
from ..kernels.attention import attend_to_all
from ..kernels.collectives import share_slicer
from .basic import MLP, LayerNorm, Linear

Rotate = Callable[[Tensor], Tensor]


class EncoderNames(NamedTuple):
    """The names of a block's tensors, which differ from family to family."""

    norms: tuple[str, str]
    qkv: tuple[str, ...]
    """Three projections, or one that holds all three."""
    output: str
    mlp: tuple[str, str]


class EncoderBlock:
    """Bidirectional attention and an MLP, each after a layer norm, for this rank's heads."""

    def __init__(
        self,
        weights: Weights,
        names: EncoderNames,
        *,
        width: int,
        heads: int,
        inner: int,
        activation: Callable[[Tensor], Tensor],
        eps: float = 1e-5,
        key_bias: bool = True,
    ) -> None:
        own_heads = weights.shard.of(heads, "attention heads")
        self.heads = len(own_heads)
        """How many heads this rank has."""
        self.attention_norm = LayerNorm.load(weights.under(names.norms[0]), width, eps)
        self.mlp_norm = LayerNorm.load(weights.under(names.norms[1]), width, eps)

        projections_per_tensor = 3 // len(names.qkv)
        keep_own_heads = share_slicer(own_heads, heads, axis=1)

        def part(tensor: Tensor) -> Tensor:
            by_projection = tensor.unflatten(0, (projections_per_tensor, -1))
            return keep_own_heads(by_projection).flatten(0, 1)

        projections = dict.fromkeys(names.qkv, projections_per_tensor * width)
        biased = names.qkv if key_bias else names.qkv[::2]
        self.qkv = Linear.load(weights, width, projections, biased, [part] * len(projections))
        self.output = Linear.by_rows(weights, width, names.output, width, bias=True)
        self.mlp = MLP(weights, names.mlp, (width, inner, width), activation)

    def __call__(
        self, x: Tensor, real: Tensor | None = None, rotary: Rotate | None = None
    ) -> Tensor:
        """Runs the block on [batch, rows, width].

        `real` is [batch, rows], and false for padding. `rotary` is for all the batch's rows.
        """
        shape = (*x.shape[:2], self.heads, -1)
        query, key, value = (heads.view(shape) for heads in self._project(x, rotary))
        return self._after_attention(x, attend_to_all(query, key, value, real))

    def cached(
        self, x: Tensor, step: TokenStep, layer: int, rotary: Rotate | None = None
    ) -> Tensor:
        """Runs the block on an autoregressive step's [rows, width], which see their contexts."""
        return self._after_attention(x, step.attend(layer, *self._project(x, rotary)))

    def _project(self, x: Tensor, rotary: Rotate | None) -> tuple[Tensor, Tensor, Tensor]:
        heads = self.qkv(self.attention_norm(x)).view(x.shape[:-1].numel(), 3, self.heads, -1)
        query, key, value = heads.unbind(1)
        if rotary:
            return rotary(query), rotary(key), value
        return query, key, value

    def _after_attention(self, x: Tensor, attended: Tensor) -> Tensor:
        x = self.output(attended).add_(x)
        return self.mlp(self.mlp_norm(x)).add_(x)
