"""A worker's counts of its own steps, which its heartbeat takes to the front."""

import bisect
import time
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from ...engines import AutoregressiveEngine, Engine
from ...engines.device.later import StreamEvent
from ...model.loaded import LoadedNode
from ..protocol import PartitionStats
from .trace import TraceBuffer

STEP_SECONDS_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
BATCH_BOUNDS = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class _Histogram:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds = bounds
        self.values = [0.0] * (len(bounds) + 2)
        """A count for each bound, one for above the last, and then the sum."""

    def add(self, value: float) -> None:
        self.values[bisect.bisect_left(self._bounds, value)] += 1
        self.values[-1] += value


class _Step(NamedTuple):
    done: StreamEvent
    queued_at: float
    node: str
    batch_size: int
    log_ids: list[str]


class _Partition:
    def __init__(self, name: str, engines: list[Engine[Any]]) -> None:
        self.name = name
        self.engines = engines
        self.running: deque[_Step] = deque()
        self.free_at = 0.0
        self.step_seconds = _Histogram(STEP_SECONDS_BOUNDS)
        self.batch_size = _Histogram(BATCH_BOUNDS)

    def read(self, gpu_peak_bytes: int) -> PartitionStats:
        engines = self.engines
        caches = [engine.cache for engine in engines if isinstance(engine, AutoregressiveEngine)]
        for cache in caches:
            cache.collect()
        return PartitionStats(
            queued_jobs=sum(len(engine.waiting) for engine in engines),
            kv_used_tokens=sum(cache.table.held * cache.page_size for cache in caches),
            kv_size_tokens=sum(cache.page_count * cache.page_size for cache in caches),
            kv_preemptions=sum(cache.preemptions for cache in caches),
            graph_replays=sum(engine.runner.replays for engine in engines),
            eager_steps=sum(engine.runner.eager_steps for engine in engines),
            gpu_peak_bytes=gpu_peak_bytes,
            step_seconds=list(self.step_seconds.values),
            batch_size=list(self.batch_size.values),
        )


class StepStats:
    """Times each step, from when its device stream was free for it until it is seen to be done."""

    def __init__(
        self,
        partitions: Mapping[str, Iterable[str]],
        nodes: Mapping[str, LoadedNode],
        trace: TraceBuffer | None = None,
    ) -> None:
        self._trace = trace
        self._on_gpu = any(node.stream.asynchronous for node in nodes.values())
        self._partitions: list[_Partition] = []
        self._partition_of: dict[str, _Partition] = {}
        for name, members in partitions.items():
            partition = _Partition(name, [each for node in members for each in nodes[node].engines])
            self._partitions.append(partition)
            self._partition_of |= dict.fromkeys(members, partition)

    def add(
        self, node: str, done: StreamEvent, queued_at: float, batch_size: int, log_ids: list[str]
    ) -> None:
        if partition := self._partition_of.get(node):
            partition.running.append(_Step(done, queued_at, node, batch_size, log_ids))
            self.poll()

    def poll(self) -> None:
        for partition in self._partitions:
            while partition.running and partition.running[0].done.passed:
                self._finish(partition, partition.running.popleft())

    def read(self) -> dict[str, PartitionStats]:
        gpu_peak_bytes = torch.cuda.max_memory_reserved() if self._on_gpu else 0
        return {partition.name: partition.read(gpu_peak_bytes) for partition in self._partitions}

    def _finish(self, partition: _Partition, step: _Step) -> None:
        began = max(step.queued_at, partition.free_at)
        partition.free_at = time.time()
        seconds = partition.free_at - began
        partition.step_seconds.add(seconds)
        partition.batch_size.add(step.batch_size)
        if self._trace:
            self._trace.add_step(
                partition.name, step.node, began, seconds, step.batch_size, step.log_ids
            )
