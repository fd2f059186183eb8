"""The gated MLP, and mixtures of them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..checkpoints import Weights
from ..kernels.collectives import all_reduce, share_slicer
from ..kernels.experts import Mixture, pack_experts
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
    """A mixture of experts, with its router.

    Each rank has a share of every expert's inner channels, so all ranks do equal work whichever
    experts are chosen.
    """

    def __init__(self, weights: Weights, width: int, config: ExpertsConfig) -> None:
        self._config = config
        self._sharded = weights.shard.size > 1
        self._mix = _load_mixture(weights, width, config)
        # The router is never quantised, since its errors would change which experts are chosen.
        self._router = Linear(weights.take("gate.weight", config.count, width))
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


def _load_mixture(weights: Weights, width: int, config: ExpertsConfig) -> Mixture:
    gate_up_names = []
    down_names = []
    for index in range(config.count):
        gate_up_names.append(f"experts.{index}.gate_proj.weight")
        gate_up_names.append(f"experts.{index}.up_proj.weight")
        down_names.append(f"experts.{index}.down_proj.weight")

    inner = config.inner
    own_channels = weights.shard.of(inner, "channels of an expert")
    gate_up = weights._matrices(gate_up_names, inner, width, part=share_slicer(own_channels, inner))
    gate_up = gate_up.view(config.count, 2 * len(own_channels), width)
    down = weights._matrices(down_names, width, inner, part=share_slicer(own_channels, inner, 1))
    return pack_experts(gate_up, down, weights._quantization)
