"""The CPU's form of CUDA graphs: a step whose shapes recur is recorded, and then replayed."""

import logging
from collections.abc import Callable, Hashable
from operator import attrgetter

import torch
from cachetools import LRUCache
from torch import Tensor

from .recording import BlockPool, Outputs, Recording, record

_TIMES_SEEN_BEFORE_RECORDING = 3
_MAX_SHAPES = 256
_SHAPE_AND_DTYPE = attrgetter("shape", "dtype")

log = logging.getLogger(__name__)


class CpuGraphs:
    """Owns one engine's recordings. If a step proves unfit, it drops them all and makes no more."""

    def __init__(self) -> None:
        self.error: str | None = None
        """Why this engine's steps cannot be replayed."""
        self._pool = BlockPool()
        # A recording, or how many times the shapes have been seen.
        self._shapes: LRUCache[Hashable, Recording | int] = LRUCache(_MAX_SHAPES)
        self._checked: set[Hashable] = set()

    def run(
        self, variant: Hashable, inputs: list[Tensor], step: Callable[[], Outputs]
    ) -> tuple[Outputs, bool]:
        """Returns the step's outputs, and whether they are a replay's."""
        key = (variant, *map(_SHAPE_AND_DTYPE, inputs))
        known = self._shapes.get(key, 0)
        if isinstance(known, Recording):
            if variant in self._checked:
                return known.replay(inputs), True
            return self._check(variant, known.replay(inputs), step()), False

        if known + 1 < _TIMES_SEEN_BEFORE_RECORDING:
            self._shapes[key] = known + 1
            return step(), False
        outputs, recording = record(self._pool, inputs, step)
        if isinstance(recording, str):
            self._give_up(recording)
        else:
            self._shapes[key] = recording
        return outputs, False

    def _check(self, variant: Hashable, replayed: Outputs, outputs: Outputs) -> Outputs:
        """A first replay has new inputs, so it shows any of their uses that went unrecorded."""
        if all(_same(replayed[name], tensor) for name, tensor in outputs.items()):
            self._checked.add(variant)
        else:
            self._give_up("a replay gave other results")
        return outputs

    def _give_up(self, reason: str) -> None:
        self.error = reason
        self._shapes.clear()
        self._pool = BlockPool()
        log.warning("A step cannot be replayed, so it runs eagerly: %s.", reason)


def _same(ours: Tensor, theirs: Tensor) -> bool:
    return torch.allclose(ours, theirs, rtol=0, atol=0, equal_nan=True)
