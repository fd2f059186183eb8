"""A worker's side of `streamflow verify`: it switches fast paths on, and notes how far they are from the plain ones."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from ..engines.capture import Paths
from ..kernels.choice import Kernels
from ..model import Component
from ..model.warm_up import warm_up
from ..transport.postbox import Postbox

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_MOST_UNEQUAL_IDS = 0.1  # implementations may break a tie between logits differently


@dataclasses.dataclass
class Finding:
    """The worst relative error of an operation's results or, if they are ids, the share of them that differ."""

    calls: int = 0
    error: float = 0.0
    tolerance: float = 0.0
    crash: str | None = None
    ids: int = 0

    def note(self, fast: Any, plain: Any) -> None:
        self.calls += 1
        pairs = list(zip(_tensors(fast), _tensors(plain), strict=True))
        # Where there are values, such as a top-k's, they show whether the indices beside them are right.
        for ours, theirs in [pair for pair in pairs if pair[1].is_floating_point()] or pairs:
            if theirs.is_floating_point():
                self.tolerance = max(self.tolerance, _TOLERANCES.get(theirs.dtype, 0))
                gap = torch.where(ours == theirs, 0, ours.double() - theirs.double()).norm()
                error = gap / theirs.double().nan_to_num(0, 0, 0).norm().clamp(min=1e-30)
                self.error = max(self.error, float(error.nan_to_num(torch.inf)))
            else:
                unequal, self.ids = self.error * self.ids + int((ours != theirs).sum()), self.ids + theirs.numel()
                self.error, self.tolerance = unequal / self.ids, _MOST_UNEQUAL_IDS


def _tensors(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result.values() if isinstance(result, Mapping) else result)


class Checks:
    """Starts with every fast path off, so that a broken one cannot stop the others from being checked."""

    def __init__(self, components: Mapping[str, Component], postbox: Postbox) -> None:
        self._components, self._postbox = components, postbox
        self.switch({})

    def switch(self, keys: Mapping[str, Collection[str]], compare: str = "", ipc: bool = False) -> None:
        """`keys` has, for each node, the topology keys whose paths to take. `compare` is one of them."""
        self._postbox.uses_device_arena = ipc
        self._findings: dict[str, dict[str, Finding]] = {node: {} for node in self._components}
        for node, component in self._components.items():
            wanted, on = component._built_from._paths, keys.get(node, ())
            note = functools.partial(self._compare, node)
            kernels = Kernels(
                wanted.kernels.fused if "kernels" in on else "torch",
                wanted.kernels.attention if "attention" in on else "torch",
                note if compare == "kernels" else None,
            )
            graphs, overlap = wanted.graphs and "cuda_graphs" in on, wanted.overlap and "overlap" in on
            for engine in component._built_from._engines:
                engine.runner.replays = engine.runner.eager_steps = 0
                engine.runner.paths = Paths(kernels, graphs, overlap, note if compare == "cuda_graphs" else None)
        if compare == "cuda_graphs":  # the other ranks follow rank 0's steps
            warm_up({node: each for node, each in self._components.items() if not each._built_from._team.shard.rank})

    def report(self) -> dict[str, Any]:
        nodes = {}
        for node, component in self._components.items():
            wanted, runners = component._built_from._paths, [engine.runner for engine in component._built_from._engines]
            nodes[node] = {
                "kernels": wanted.kernels.fused,
                "attention": wanted.kernels.attention,
                "cuda_graphs": wanted.graphs and component._built_from._lane.asynchronous,
                "overlap": wanted.overlap and component._built_from._lane.asynchronous,
                "steps": sum(runner.replays + runner.eager_steps for runner in runners),
                "refusal": next((runner.refusal for runner in runners if runner.refusal), None),
                "findings": {name: dataclasses.asdict(each) for name, each in self._findings[node].items()},
            }
        return {"nodes": nodes, "device_tensors_sent": self._postbox.device_tensors_sent}

    def _compare(self, node: str, name: str, fast: Callable[[], Any], plain: Callable[[], Any]) -> Any:
        finding, result = self._findings[node].setdefault(name, Finding()), None
        if not finding.crash:
            try:
                result = fast()
            except Exception as error:
                finding.crash = f"{type(error).__name__}: {error}"
        expected = plain()
        if not finding.crash:
            finding.note(result, expected)
        return expected
