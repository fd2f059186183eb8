"""The pre-norm transformer block whose rows all see each other."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ..checkpoints import Weights
from ..engines import TokenStep
from ..kernels.attention import attend_to_all
from ..kernels.collectives import units
from .basic import MLP, LayerNorm, Linear

Rotate = Callable[[Tensor], Tensor]


class EncoderNames(NamedTuple):
    """Each family calls a block's tensors something else."""

    norms: tuple[str, str]
    qkv: tuple[str, ...]
    """Three projections, or one that holds all three."""
    output: str
    mlp: tuple[str, str]


class EncoderBlock:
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
        own = weights.shard.of(heads, "attention heads")
        fused = 3 // len(names.qkv)
        self.heads = len(own)
        """This rank's."""

        def part(tensor: Tensor) -> Tensor:
            return units(own, heads, 1)(tensor.unflatten(0, (fused, -1))).flatten(0, 1)

        self.attention_norm, self.mlp_norm = (
            LayerNorm.load(weights.under(name), width, eps) for name in names.norms
        )
        projections = dict.fromkeys(names.qkv, fused * width)
        self.qkv = Linear.load(
            weights, width, projections, key_bias or names.qkv[::2], [part] * len(projections)
        )
        self.output = Linear.by_rows(weights, width, names.output, width, bias=True)
        self.mlp = MLP(weights, names.mlp, (width, inner, width), activation)

    def __call__(
        self, x: Tensor, real: Tensor | None = None, rotary: Rotate | None = None
    ) -> Tensor:
        """x: [batch, rows, width]. real: [batch, rows], false for padding.

        `rotary` is for all the batch's rows.
        """
        query, key, value = (
            part.view(*x.shape[:2], self.heads, -1) for part in self._heads(x, rotary)
        )
        return self._finish(x, attend_to_all(query, key, value, real))

    def cached(
        self, x: Tensor, step: TokenStep, layer: int, rotary: Rotate | None = None
    ) -> Tensor:
        """The same for an autoregressive engine's rows, [rows, width], which also see their
        contexts.
        """
        return self._finish(x, step.attend(layer, *self._heads(x, rotary)))

    def _heads(self, x: Tensor, rotary: Rotate | None) -> tuple[Tensor, Tensor, Tensor]:
        heads = self.qkv(self.attention_norm(x)).view(x.shape[:-1].numel(), 3, self.heads, -1)
        query, key, value = heads.unbind(1)
        return (rotary(query), rotary(key), value) if rotary else (query, key, value)

    def _finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = self.output(attended).add_(x)
        return self.mlp(self.mlp_norm(x)).add_(x)
