"""How much memory a topology needs, and whether this machine has it."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..checkpoints import split_revision
from ..errors import CheckpointError, TopologyError
from ..model import Memory
from .resolved import Topology

PROCESS_BYTES = 400e6
"""Roughly what Python, torch, tokenizers and one step's activations take in a process."""

_UNTOUCHED_BYTES = 2 << 30  # for steps larger than any that was warmed, such as a big image's
_ALTERNATIVE = " `streamflow up voice` runs a small speech model on any CPU, in 2.5 GB."
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def in_words(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


Needs = Mapping[str, Mapping[str, Memory]]
"""By worker, then by node."""


def estimate_from(
    topology: Topology,
    node: str,
    folders: Mapping[str, Path],
    worker: str,
    shared: dict[Any, Any] | None,
) -> Memory:
    setup = topology.setup(node, folders, estimating=True, worker=worker, shared=shared)
    try:
        return topology.nodes[node].component.estimate(setup)
    except TopologyError as error:
        raise TopologyError(f"The tp_size of node {node!r}: {error}") from None


def estimate(
    topology: Topology, node: str, built: dict[str, Any] | None = None, worker: str | None = None
) -> Memory:
    """Fetches no weights.

    Given one dict as `built` for every node, what nodes share counts only for the first.
    """
    worker = worker or topology.first_worker_of(node)
    try:
        folders = {
            name: topology.fetch(name, weights=False)
            for name in topology.nodes[node].component.checkpoints
        }
    except CheckpointError:
        if node in (known := known_needs(topology)[worker]):
            return known[node]
        raise
    return estimate_from(
        topology, node, folders, worker, None if built is None else built.setdefault(worker, {})
    )


def known_sizes(topology: Topology) -> dict[str, Memory]:
    return {
        node: Memory(size)
        for location in topology.checkpoints.values()
        for node, size in topology.model.published_bytes.get(
            split_revision(location)[0], {}
        ).items()
        if node in topology.nodes
    }


def known_needs(topology: Topology) -> Needs:
    known = known_sizes(topology)
    return {
        name: {
            node: Memory(known[node].weights // size)
            for node, size in worker.tp_sizes.items()
            if node in known
        }
        for name, worker in topology.workers.items()
    }


def totals(
    topology: Topology, host: str, needs: Needs, cpu_caches: bool = True
) -> dict[str, float]:
    """Bytes on each of a host's devices."""
    workers = topology.workers_on(host)
    sums = {"cpu": (len(workers) + 1) * PROCESS_BYTES}
    for name, worker in workers.items():
        for weights, cache in needs[name].values():
            sums[worker.device] = (
                sums.get(worker.device, 0)
                + weights
                + cache * (cpu_caches or worker.device != "cpu")
            )
    return sums


def capacity(device: str) -> int:
    """All of it, not what is free: only a certain failure should stop a start."""
    if device != "cpu":
        return int(torch.cuda.get_device_properties(device).total_memory)
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def check_memory(topology: Topology, host: str, needs: Needs) -> None:
    # A CPU's KV cache takes memory only as it fills.
    for device, needed in totals(topology, host, needs, cpu_caches=False).items():
        if needed > (available := capacity(device)):
            owner = (
                device
                if device != "cpu"
                else "this machine"
                if len(topology.hosts) == 1
                else f"host {host!r}"
            )
            raise TopologyError(
                f"{topology.model_name} needs at least {in_words(needed)} of memory on {device}, "
                f"and {owner} has "
                f"{in_words(available)}. `streamflow plan` shows what takes it.{_ALTERNATIVE}"
            )


class Measured(NamedTuple):
    """A worker's device memory in bytes, once it is warm and before it captures its graphs."""

    free: int
    caches: int
    graph_pools: int
    """What those will take."""


def cache_growth(topology: Topology, warm: Mapping[str, Measured]) -> dict[str, float]:
    """By what factor each worker's KV caches can grow.

    Workers on a device divide what the last of them to warm up left, in proportion to the caches
    that they have.
    """
    factors = {}
    for name, worker in topology.workers.items():
        sharing = [
            warm[other]
            for other, each in topology.workers_on(worker.host).items()
            if each.device == worker.device
        ]
        free = min(each.free for each in sharing)
        spare = max(free - sum(each.graph_pools for each in sharing) - _UNTOUCHED_BYTES, 0)
        factors[name] = 1 + worker.kv_memory * spare / max(sum(each.caches for each in sharing), 1)
    # Ranks have the same pages.
    return {
        name: min(factors[rank] for rank in topology.ranks_of(each.leader))
        for name, each in topology.workers.items()
    }


def check_devices(topology: Topology, host: str) -> None:
    for name, worker in topology.workers_on(host).items():
        device = torch.device(worker.device)
        if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
            if count:
                raise TopologyError(
                    f"Worker {name!r} needs {worker.device}, and torch sees only {count} CUDA "
                    "devices here. Put it on "
                    "one of those, lower `replicas` or `tp_size`, or give its partitions another "
                    "`host`."
                )
            size = ""
            with contextlib.suppress(CheckpointError):
                built: dict[str, Any] = {}
                placed = [
                    (node, each)
                    for each, process in topology.workers.items()
                    for node in process.nodes
                ]
                needed = sum(sum(estimate(topology, node, built, each)) for node, each in placed)
                size = f"{topology.model_name} needs at least {in_words(needed)} of memory. "
            raise TopologyError(
                f"Worker {name!r} needs {worker.device}, and torch sees {count} CUDA devices "
                f"here. {size}"
                "--device cpu runs it on the CPU, where this machine has "
                f"{in_words(capacity('cpu'))}.{_ALTERNATIVE}"
            )
