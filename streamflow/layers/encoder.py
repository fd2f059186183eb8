"""The pre-norm transformer block whose rows all see each other."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from ..engines import TokenStep
from .basic import MLP, LayerNorm, Linear

Rotate = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class EncoderBlock:
    """Made from its parts, since each family names their tensors differently."""

    heads: int
    attention_norm: LayerNorm
    qkv: Linear
    output: Linear
    mlp_norm: LayerNorm
    mlp: MLP

    def __call__(self, x: Tensor, real: Tensor | None = None, rotary: Rotate | None = None) -> Tensor:
        """x: [batch, rows, width]. real: [batch, rows], false for padding. `rotary` is for all the batch's rows."""
        batch, rows, width = x.shape
        query, key, value = (part.view(batch, rows, self.heads, -1).transpose(1, 2) for part in self._heads(x, rotary))
        mixed = F.scaled_dot_product_attention(query, key, value, None if real is None else real[:, None, None])
        return self._finish(x, mixed.transpose(1, 2).reshape(batch, rows, width))

    def cached(self, x: Tensor, step: TokenStep, layer: int, rotary: Rotate | None = None) -> Tensor:
        """The same for an autoregressive engine's rows, [rows, width], which also see their contexts."""
        return self._finish(x, step.attend(layer, *self._heads(x, rotary)))

    def _heads(self, x: Tensor, rotary: Rotate | None) -> tuple[Tensor, Tensor, Tensor]:
        heads = self.qkv(self.attention_norm(x)).view(-1, 3, self.heads, x.shape[-1] // self.heads)
        query, key, value = heads.unbind(1)
        return (rotary(query), rotary(key), value) if rotary else (query, key, value)

    def _finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = self.output(attended).add_(x)
        return self.mlp(self.mlp_norm(x)).add_(x)
