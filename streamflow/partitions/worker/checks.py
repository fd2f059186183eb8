"""A worker's side of `streamflow verify`: it switches fast paths on, and measures their errors."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ...engines.device.cuda_graphs import FastPaths
from ...kernels.choice import Kernels
from ...model.loaded import LoadedNode
from ...model.warm_up import warm_up
from ...transport.serializer import Serializer
from ..protocol import ChecksReport, Finding, Message, NodeChecks, SwitchFastPaths

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_MAX_UNEQUAL_IDS = 0.1  # implementations may break a tie between logits differently


class Checks:
    """Owns the findings since the last switch.

    It starts with every fast path off, so that a broken one cannot stop the others being checked.
    """

    def __init__(self, nodes: Mapping[str, LoadedNode], serializer: Serializer[Message]) -> None:
        self._nodes = nodes
        self._serializer = serializer
        self.switch(SwitchFastPaths({}))

    def switch(self, order: SwitchFastPaths) -> None:
        self._serializer.uses_device_arena = order.cuda_ipc
        self._findings: dict[str, dict[str, Finding]] = {name: {} for name in self._nodes}
        for name, node in self._nodes.items():
            paths = self._paths_for(name, order)
            for engine in node.engines:
                engine.runner.reset_counts()
                engine.runner.paths = paths
        if order.compare == "cuda_graphs":
            # The other ranks follow rank 0's steps.
            warm_up({name: node for name, node in self._nodes.items() if node.rank == 0})

    def report(self, worker: str) -> ChecksReport:
        nodes = {name: self._report_on(name) for name in self._nodes}
        return ChecksReport(worker, nodes, self._serializer.device_tensors_sent)

    def _paths_for(self, name: str, order: SwitchFastPaths) -> FastPaths:
        configured = self._nodes[name].fast_paths
        keys = order.keys.get(name, [])
        compare = functools.partial(self._compare, name)
        kernels = Kernels(
            configured.kernels.fused if "kernels" in keys else "torch",
            configured.kernels.attention if "attention" in keys else "torch",
            compare if order.compare == "kernels" else None,
        )
        return FastPaths(
            kernels,
            graphs=configured.graphs and "cuda_graphs" in keys,
            overlap=configured.overlap and "overlap" in keys,
            compare_replays=compare if order.compare == "cuda_graphs" else None,
        )

    def _report_on(self, name: str) -> NodeChecks:
        node = self._nodes[name]
        configured = node.fast_paths
        runners = [engine.runner for engine in node.engines]
        capture_errors = (runner.capture_error for runner in runners if runner.capture_error)
        # A CPU replays only the steps of lowered loops.
        has_replayed = any(runner.replays or runner.capture_error for runner in runners)
        return NodeChecks(
            on_gpu=node.stream.asynchronous,
            kernels=configured.kernels.fused,
            attention=configured.kernels.attention,
            cuda_graphs=configured.graphs and (node.stream.asynchronous or has_replayed),
            overlap=configured.overlap and node.stream.asynchronous,
            steps=sum(runner.replays + runner.eager_steps for runner in runners),
            capture_error=next(capture_errors, None),
            findings=self._findings[name],
        )

    def _compare(
        self, node: str, operation: str, fast: Callable[[], Any], plain: Callable[[], Any]
    ) -> Any:
        """Runs both, and goes on with the plain result."""
        finding = self._findings[node].setdefault(operation, Finding())
        result = None
        if not finding.crash:
            try:
                result = fast()
            except Exception as error:
                finding.crash = f"{type(error).__name__}: {error}"
        expected = plain()
        if not finding.crash:
            _add_to(finding, result, expected)
        return expected


def _add_to(finding: Finding, result: Any, expected: Any) -> None:
    finding.calls += 1
    pairs = list(zip(_tensors(result), _tensors(expected), strict=True))
    # Values, such as a top-k's, also show whether the indices beside them are right.
    float_pairs = [(ours, theirs) for ours, theirs in pairs if theirs.is_floating_point()]
    for ours, theirs in float_pairs or pairs:
        if theirs.is_floating_point():
            finding.tolerance = max(finding.tolerance, _TOLERANCES.get(theirs.dtype, 0))
            finding.error = max(finding.error, _relative_error(ours, theirs))
        else:
            unequal = finding.error * finding.ids + int((ours != theirs).sum())
            finding.ids += theirs.numel()
            finding.error = unequal / finding.ids
            finding.tolerance = _MAX_UNEQUAL_IDS


def _relative_error(ours: Tensor, theirs: Tensor) -> float:
    gap = torch.where(ours == theirs, 0, ours.double() - theirs.double()).norm()
    size = theirs.double().nan_to_num(0, 0, 0).norm().clamp(min=1e-30)
    return float((gap / size).nan_to_num(torch.inf))


def _tensors(result: Any) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    return list(result.values() if isinstance(result, Mapping) else result)
