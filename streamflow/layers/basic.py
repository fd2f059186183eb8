"""Projections, embeddings and norms."""

from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ..checkpoints import Weights
from ..kernels.experts import pack_choices
from ..kernels.linear import fits_in_half, pack_linear
from ..kernels.rowwise import add_rms_norm, rms_norm, snake


class Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self._product = pack_linear(weight, bias)

    @classmethod
    def load(
        cls, weights: Weights, inputs: int, outputs: Mapping[str, int], bias: bool | Collection[str] = False
    ) -> "Linear":
        """One product for all the named projections, with their outputs side by side. `bias` may name some of them."""
        biased = (outputs if bias else ()) if isinstance(bias, bool) else bias
        parts = [weights.take(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        weight = torch.cat(parts) if len(parts) > 1 else parts[0]
        biases = [
            weights.take(f"{name}.bias", size) if name in biased else weight.new_zeros(size)
            for name, size in outputs.items()
        ]
        return cls(weight, torch.cat(biases) if biased else None)

    def __call__(self, x: Tensor) -> Tensor:
        return self._product(x)


class SwitchedLinear:
    """Each row is multiplied by the one of several matrices that it chooses, and no other is read."""

    def __init__(self, matrices: Tensor) -> None:
        self._product = pack_choices(matrices)

    def __call__(self, x: Tensor, chosen: Tensor) -> Tensor:
        return self._product(x, chosen)


class MLP:
    """The two biased projections in `names`, with an activation between. `sizes` are input, inner and output."""

    def __init__(
        self, weights: Weights, names: Sequence[str], sizes: Sequence[int], activation: Callable[[Tensor], Tensor]
    ) -> None:
        self._up, self._down = (Linear.load(weights, sizes[i], {names[i]: sizes[i + 1]}, bias=True) for i in (0, 1))
        self._activation = activation

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._activation(self._up(x)))


class Embedding:
    def __init__(self, weights: Weights, rows: int, width: int, name: str = "weight") -> None:
        table = weights.take(name, rows, width)
        self._table = table.half() if fits_in_half(table) else table
        self._dtype = weights.dtype

    def __call__(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self._table).to(self._dtype)

    @property
    def table(self) -> Tensor:
        return self._table.to(self._dtype)


class RMSNorm:
    def __init__(self, weights: Weights, width: int, eps: float) -> None:
        self._weight = weights.take("weight", width)
        self._eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return rms_norm(x, self._weight, self._eps)

    def of_sum(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The sum, and its norm."""
        return add_rms_norm(x, residual, self._weight, self._eps)


class Snake:
    """The periodic activation of vocoders, x + sin(frequency * x)^2 / divisor, with channels last."""

    def __init__(self, frequency: Tensor, divisor: Tensor) -> None:
        self._frequency, self._gain = frequency, 1 / (divisor + 1e-9)

    def __call__(self, x: Tensor) -> Tensor:
        return snake(x, self._frequency, self._gain)


class LayerNorm:
    def __init__(self, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> None:
        self._weight, self._bias, self._eps = weight, bias, eps

    @classmethod
    def load(cls, weights: Weights, width: int, eps: float = 1e-5) -> "LayerNorm":
        return cls(weights.take("weight", width), weights.take("bias", width), eps)

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self._weight.shape, self._weight, self._bias, self._eps)
