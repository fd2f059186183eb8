"""The pre-norm transformer block whose rows all see each other."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from .basic import MLP, LayerNorm, Linear
from .rotary import Rotary


@dataclass(frozen=True)
class EncoderBlock:
    """Made from its parts, since each family names their tensors differently."""

    heads: int
    attention_norm: LayerNorm
    qkv: Linear
    output: Linear
    mlp_norm: LayerNorm
    mlp: MLP

    def __call__(self, x: Tensor, real: Tensor | None = None, rotary: Rotary | None = None) -> Tensor:
        """x: [batch, rows, width]. real: [batch, rows], false for padding. `rotary` is for all the batch's rows."""
        batch, rows, width = x.shape
        query, key, value = self.qkv(self.attention_norm(x)).view(batch * rows, 3, self.heads, -1).unbind(1)
        if rotary:
            query, key = rotary(query), rotary(key)
        query, key, value = (part.view(batch, rows, self.heads, -1).transpose(1, 2) for part in (query, key, value))
        mixed = F.scaled_dot_product_attention(query, key, value, None if real is None else real[:, None, None])
        x = self.output(mixed.transpose(1, 2).reshape(batch, rows, width)).add_(x)
        return self.mlp(self.mlp_norm(x)).add_(x)
