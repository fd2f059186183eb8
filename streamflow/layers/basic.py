"""Projections, embeddings and norms."""

from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ..checkpoints import Weights
from ..kernels.collectives import Part, Shard, all_gather, all_reduce, units
from ..kernels.experts import pack_choices
from ..kernels.linear import pack_linear
from ..kernels.panels import fits_in_half
from ..kernels.quantized import Quantization
from ..kernels.rowwise import add_rms_norm, rms_norm, snake


class Linear:
    def __init__(
        self, weight: Tensor, bias: Tensor | None = None, quantization: Quantization | None = None
    ) -> None:
        self._product = pack_linear(weight, bias, quantization)

    @classmethod
    def load(
        cls,
        weights: Weights,
        inputs: int,
        outputs: Mapping[str, int],
        bias: bool | Collection[str] = False,
        parts: Sequence[Part] = (),
    ) -> "Linear":
        """One product for all the named projections, with their outputs side by side.

        `bias` may name some of them.

        With `parts`, one for each, it is column-parallel: it makes only the outputs that they pick.
        """
        biased = (outputs if bias else ()) if isinstance(bias, bool) else bias
        matrices = []
        biases = []
        for (name, size), part in zip(
            outputs.items(), parts or [lambda tensor: tensor] * len(outputs), strict=True
        ):
            matrices.append(
                matrix := weights._matrices([f"{name}.weight"], size, inputs, part=part)[0]
            )
            stored = name in biased
            biases.append(
                weights.take(f"{name}.bias", size, part=part)
                if stored
                else matrix.new_zeros(len(matrix))
            )
        joined = torch.cat(matrices) if len(matrices) > 1 else matrices[0]
        return cls(joined, torch.cat(biases) if biased else None, weights._quantization)

    @classmethod
    def by_columns(
        cls,
        weights: Weights,
        inputs: int,
        outputs: Mapping[str, int],
        bias: bool | Collection[str] = False,
    ) -> "Linear":
        """As `load`, with each rank making an equal share of each projection."""
        parts = [units(weights.shard.of(size, "channels"), size) for size in outputs.values()]
        return cls.load(weights, inputs, outputs, bias, parts)

    @classmethod
    def by_rows(
        cls,
        weights: Weights,
        inputs: int,
        name: str,
        outputs: int,
        bias: bool = False,
        *,
        summed: bool = True,
    ) -> "Linear":
        """For an input of which each rank has an equal share.

        Unless `summed`, the result is this rank's term.
        """
        shard = weights.shard
        offset = weights.take(f"{name}.bias", outputs) if bias else None
        part = units(shard.of(inputs, "channels"), inputs, 1)
        (matrix,) = weights._matrices([f"{name}.weight"], outputs, inputs, part=part)
        layer = cls(matrix, None if shard.rank else offset, weights._quantization)
        return layer._then(all_reduce) if summed and shard.size > 1 else layer

    @classmethod
    def head(cls, weights: Weights, inputs: int, name: str, outputs: int) -> "Linear":
        """Logits. Each rank computes a share of them, and gets all."""
        part = units(weights.shard.most_of(outputs), outputs)
        return cls.load(weights, inputs, {name: outputs}, parts=[part])._gathered(
            weights.shard, outputs
        )

    def __call__(self, x: Tensor) -> Tensor:
        return self._product(x)

    def _then(self, finish: Callable[[Tensor], Tensor]) -> "Linear":
        product = self._product
        self._product = lambda x: finish(product(x))
        return self

    def _gathered(self, shard: Shard, outputs: int) -> "Linear":
        return self._then(_gatherer(shard, outputs)) if shard.size > 1 else self


def _gatherer(shard: Shard, outputs: int) -> Callable[[Tensor], Tensor]:
    each = len(shard.most_of(outputs))
    return lambda share: all_gather(F.pad(share, (0, each - share.shape[-1])))[
        ..., :outputs
    ].contiguous()


class SwitchedLinear:
    """Each row is multiplied by the one of several matrices that it chooses, and no other is
    read.
    """

    def __init__(
        self, weights: Weights, name: str, *shape: int, first: int, choices: int, outputs: int
    ) -> None:
        """The matrices lie end to end in a stored one, from its row `first`.

        Ranks share them as they do a head.
        """
        own = units(weights.shard.most_of(outputs), outputs, 1)
        matrices = weights.take(
            name,
            *shape,
            part=lambda rows: own(
                rows[first : first + choices * outputs].view(choices, outputs, -1)
            ),
        )
        self._product = pack_choices(matrices)
        self._gather = _gatherer(weights.shard, outputs) if weights.shard.size > 1 else None

    def __call__(self, x: Tensor, chosen: Tensor) -> Tensor:
        share = self._product(x, chosen)
        return self._gather(share) if self._gather else share


class MLP:
    """The two biased projections in `names`, with an activation between.

    `sizes` are input, inner and output.
    """

    def __init__(
        self,
        weights: Weights,
        names: Sequence[str],
        sizes: Sequence[int],
        activation: Callable[[Tensor], Tensor],
    ) -> None:
        self._up = Linear.by_columns(weights, sizes[0], {names[0]: sizes[1]}, bias=True)
        self._down = Linear.by_rows(weights, sizes[1], names[1], sizes[2], bias=True)
        self._activation = activation

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._activation(self._up(x)))


class Embedding:
    """Each rank holds a share of the rows."""

    def __init__(self, weights: Weights, rows: int, width: int, name: str = "weight") -> None:
        self._shard = weights.shard
        self._rows = rows
        own = weights.shard.most_of(rows)
        table = weights.take(name, rows, width, part=units(own, rows))
        if weights.shard.size > 1:
            places = torch.arange(rows)[:, None] - own.start
            self._places = places.masked_fill(places >= len(own), -1).to(weights.device)
        self._table = table.half() if fits_in_half(table) else table
        self._dtype = weights.dtype
        self._quantization = weights._quantization

    def __call__(self, ids: Tensor) -> Tensor:
        if self._shard.size == 1:
            return F.embedding(ids, self._table).to(self._dtype)
        places = F.embedding(ids, self._places)  # so that a bad id raises, as it does with one rank
        return all_reduce(
            F.embedding(places[..., 0].clamp(min=0), self._table).to(self._dtype) * (places >= 0)
        )

    def as_head(self) -> Linear:
        """The logits of a model whose head is tied to it."""
        return Linear(self._table.to(self._dtype), None, self._quantization)._gathered(
            self._shard, self._rows
        )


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
    """The periodic activation of vocoders, x + sin(frequency * x)^2 / divisor, with channels
    last.
    """

    def __init__(self, frequency: Tensor, divisor: Tensor) -> None:
        self._frequency = frequency
        self._gain = 1 / (divisor + 1e-9)

    def __call__(self, x: Tensor) -> Tensor:
        return snake(x, self._frequency, self._gain)


class LayerNorm:
    def __init__(self, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> None:
        self._weight = weight
        self._bias = bias
        self._eps = eps

    @classmethod
    def load(cls, weights: Weights, width: int, eps: float = 1e-5) -> "LayerNorm":
        return cls(weights.take("weight", width), weights.take("bias", width), eps)

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self._weight.shape, self._weight, self._bias, self._eps)
