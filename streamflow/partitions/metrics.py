"""Prometheus metrics. The front counts what happens to requests, and workers' pulses bring the rest."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from .gauges import BATCH_BOUNDS, STEP_SECONDS_BOUNDS

Readings = Mapping[str, Mapping[str, Mapping[str, Any]]]
"""By worker, what its `Gauges.read` gave."""

_GAUGES = {
    "queue": (GaugeMetricFamily, "queued_jobs", "Jobs that wait for a step."),
    "kv_used": (GaugeMetricFamily, "kv_used_tokens", "KV entries in pages that requests hold."),
    "kv_size": (GaugeMetricFamily, "kv_size_tokens", "KV entries that there is room for."),
    "preemptions": (CounterMetricFamily, "kv_preemptions", "Contexts moved to host memory to make room."),
    "replays": (CounterMetricFamily, "graph_replays", "Steps that replayed a CUDA graph."),
    "eager_steps": (CounterMetricFamily, "eager_steps", "Steps that did not."),
    "peak_memory": (GaugeMetricFamily, "gpu_peak_bytes", "The most GPU memory that torch has held in the worker."),
}
_HISTOGRAMS = {
    "seconds": (STEP_SECONDS_BOUNDS, "step_seconds", "The time that a step took."),
    "batches": (BATCH_BOUNDS, "batch_size", "The jobs in a step."),
}


class Metrics(Collector):
    def __init__(self, readings: Callable[[], Readings] = dict) -> None:
        self.registry, self._readings = CollectorRegistry(), readings
        own: dict[str, Any] = {"namespace": "streamflow", "registry": self.registry}
        self.requests = Counter("requests", "Requests that have ended.", ["task", "outcome"], **own)
        self.in_flight = Gauge("requests_in_flight", "Requests that have not ended.", **own)
        self.first_audio = Histogram("first_audio_seconds", "From a request's arrival to its first audio.", **own)
        self.real_time_factor = Histogram(
            "real_time_factor",
            "A finished stream's time over its audio's length.",
            buckets=(0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5, 3),
            **own,
        )
        self.audio = Counter("audio_seconds", "Audio made.", **own)
        self.underruns = Counter("underruns", "Times that audio came after the listener had run out.", **own)
        self.refusals = Counter("refusals", "Requests turned away.", ["reason"], **own)
        self.capacity = Gauge("capacity_streams", "The streams that can be kept up with, as measured.", **own)
        self.playing = Gauge("playing_streams", "Streams that are being spoken.", **own)
        self.waiting = Gauge("waiting_streams", "Streams that wait to start.", **own)
        self.replays = Counter("replays", "Requests run again after the loss of a worker.", **own)
        self.losses = Counter("worker_losses", "Workers that died, hung or were cut off.", ["worker"], **own)
        for reason in ("capacity", "connections"):
            self.refusals.labels(reason)
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        labels = ["worker", "partition"]
        rows = [([worker, name], each) for worker, read in self._readings().items() for name, each in read.items()]
        for key, (family, name, meaning) in _GAUGES.items():
            metric = family(f"streamflow_{name}", meaning, labels=labels)
            for values, reading in rows:
                metric.add_metric(values, reading[key])
            yield metric
        for key, (bounds, name, meaning) in _HISTOGRAMS.items():
            histogram = HistogramMetricFamily(f"streamflow_{name}", meaning, labels=labels)
            for values, reading in rows:
                *counts, total = reading[key]
                buckets = zip([*map(str, map(float, bounds)), "+Inf"], itertools.accumulate(counts), strict=True)
                histogram.add_metric(values, list(buckets), total)
            yield histogram
