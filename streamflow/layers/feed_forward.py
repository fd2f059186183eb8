"""The gated MLP, and mixtures of them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..checkpoints import Weights
from ..kernels.collectives import all_reduce, units
from ..kernels.experts import pack_experts
from ..kernels.rowwise import gated_silu, sigmoid, top_k
from .basic import Linear


class GatedMLP:
    def __init__(
        self, weights: Weights, width: int, inner: int, bias: bool = False, summed: bool = True
    ) -> None:
        self._gate_up = Linear.by_columns(
            weights, width, {"gate_proj": inner, "up_proj": inner}, bias
        )
        self._down = Linear.by_rows(weights, inner, "down_proj", width, bias, summed=summed)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(gated_silu(self._gate_up(x)))


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig:
    count: int
    chosen: int
    inner: int
    renormalise: bool
    """Whether the chosen experts' shares are scaled to sum to one."""
    shared_inner: int = 0
    """The size of one more expert, which every row uses through a sigmoid gate."""


class Experts:
    """Each rank has a share of every expert's inner channels, so all do equal work whichever are
    chosen.
    """

    def __init__(self, weights: Weights, width: int, config: ExpertsConfig) -> None:
        self._config = config
        self._sharded = weights.shard.size > 1
        count = config.count
        inner = config.inner
        gate_up = [
            f"experts.{index}.{name}_proj.weight"
            for index in range(count)
            for name in ("gate", "up")
        ]
        down = [f"experts.{index}.down_proj.weight" for index in range(count)]
        own = weights.shard.of(inner, "channels of an expert")
        self._mix = pack_experts(
            weights._matrices(gate_up, inner, width, part=units(own, inner)).view(
                count, 2 * len(own), width
            ),
            weights._matrices(down, width, inner, part=units(own, inner, 1)),
            weights._quantization,
        )
        self._router = Linear(
            weights.take("gate.weight", count, width)
        )  # never quantised: its errors change the choice
        if config.shared_inner:
            self._shared = GatedMLP(
                weights.under("shared_expert"), width, config.shared_inner, summed=False
            )
            self._shared_gate = Linear.load(weights, width, {"shared_expert_gate": 1})

    def __call__(self, x: Tensor) -> Tensor:
        scores = self._router(x)
        if self._config.renormalise:
            scores, chosen = top_k(scores, self._config.chosen)
            shares = scores.softmax(-1, dtype=torch.float32)
        else:
            shares, chosen = top_k(scores.softmax(-1, dtype=torch.float32), self._config.chosen)
        mixed = self._mix(x, chosen, shares)
        if self._config.shared_inner:
            mixed.addcmul_(self._shared(x), sigmoid(self._shared_gate(x)))
        return all_reduce(mixed) if self._sharded else mixed
