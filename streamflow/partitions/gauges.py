"""What a worker notes of its own steps: counts for the metrics, and if it is tracing, events for the timeline."""

import bisect
import time
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from ..engines import AutoregressiveEngine, Engine
from ..engines.later import Mark
from ..model import Component

STEP_SECONDS_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
BATCH_BOUNDS = (1, 2, 4, 8, 16, 32, 64, 128, 256)

Event = tuple[str, str, float, float | None, dict[str, Any]]
"""Its track, its name, when it began by `time.time`, how long it took unless it is an instant, and details."""


class _Counts:
    """A count for each bound and one for above the last, and then the sum."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds, self.values = bounds, [0.0] * (len(bounds) + 2)

    def add(self, value: float) -> None:
        self.values[bisect.bisect_left(self._bounds, value)] += 1
        self.values[-1] += value


class Gauges:
    def __init__(
        self, partitions: Mapping[str, Iterable[str]], components: Mapping[str, Component], tracing: bool = False
    ) -> None:
        self.tracing = tracing
        self.events: list[Event] = []
        self._engines = {
            name: [engine for node in nodes for engine in components[node]._built_from._engines]
            for name, nodes in partitions.items()
        }
        self._partition_of = {node: name for name, nodes in partitions.items() for node in nodes}
        self._seconds = {name: _Counts(STEP_SECONDS_BOUNDS) for name in partitions}
        self._batches = {name: _Counts(BATCH_BOUNDS) for name in partitions}
        self._running: dict[str, deque[tuple[Mark, float, str, int, Collection[str]]]] = {
            n: deque() for n in partitions
        }
        self._free_at = dict.fromkeys(partitions, 0.0)

    def queued(self, node: str, mark: Mark, started: float, jobs: int, requests: Collection[str]) -> None:
        if node in self._partition_of:
            self._running[self._partition_of[node]].append((mark, started, node, jobs, requests))
            self.poll()

    def poll(self) -> None:
        """A step lasts from when its lane was free for it until the device is seen to be done."""
        for partition, steps in self._running.items():
            while steps and steps[0][0].passed:
                _, started, node, jobs, requests = steps.popleft()
                started, self._free_at[partition] = max(started, self._free_at[partition]), time.time()
                self._seconds[partition].add(seconds := self._free_at[partition] - started)
                self._batches[partition].add(jobs)
                if self.tracing:
                    self.events.append((partition, node, started, seconds, {"batch": jobs, "requests": list(requests)}))

    def delivered(self, edge: str, request: str, items: list[Any]) -> None:
        self.events.append(("edges", edge, time.time(), None, {"request": request, "items": len(items)}))

    def read(self) -> dict[str, dict[str, Any]]:
        on_gpu = any(engine.runner.lane.asynchronous for engines in self._engines.values() for engine in engines)
        memory = {"peak_memory": torch.cuda.max_memory_reserved() if on_gpu else 0}
        return {name: self._read(name, engines) | memory for name, engines in self._engines.items()}

    def _read(self, partition: str, engines: list[Engine[Any]]) -> dict[str, Any]:
        caches = [engine.cache for engine in engines if isinstance(engine, AutoregressiveEngine)]
        for cache in caches:
            cache.collect()
        return {
            "queue": sum(len(engine.waiting) for engine in engines),
            "kv_used": sum(cache.table.held * cache.page_size for cache in caches),
            "kv_size": sum(cache.page_count * cache.page_size for cache in caches),
            "preemptions": sum(cache.preemptions for cache in caches),
            "replays": sum(engine.runner.replays for engine in engines),
            "eager_steps": sum(engine.runner.eager_steps for engine in engines),
            "seconds": list(self._seconds[partition].values),
            "batches": list(self._batches[partition].values),
        }
