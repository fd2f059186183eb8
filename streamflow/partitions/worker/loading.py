"""Builds a worker's nodes from their checkpoints, and sizes their KV caches."""

import functools
import gc
import os
from collections.abc import Callable, Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ...engines import AutoregressiveEngine
from ...engines.device.streams import open_stream
from ...engines.device.tp_group import TensorSpec, TPGroup
from ...kernels.choice import using
from ...kernels.collectives import Shard
from ...model.loaded import LoadedNode
from ...topology import Topology
from ...topology.memory import estimate_from
from ...transport.serializer import Payload
from ..protocol import CallOnRanks, Message

TPGroups = dict[tuple[str, int], TPGroup]
"""By partition and size."""
SendToRanks = Callable[[list[str], Message], None]


def estimate_nodes(
    topology: Topology, worker: str, configs: Mapping[str, Path]
) -> dict[str, tuple[int, int]]:
    shared: dict[Hashable, Any] = {}
    nodes = topology.workers[worker].nodes
    return {node: estimate_from(topology, node, configs, worker, shared) for node in nodes}


def create_tp_groups(
    topology: Topology, worker: str, rendezvous: Path, send: SendToRanks
) -> TPGroups:
    """One for each partition and `tp_size` that the worker is in. It waits for the other ranks."""
    spec = topology.workers[worker]
    leader = topology.workers[spec.leader]
    ranks = topology.ranks_of(spec.leader)
    device = torch.device(spec.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if len(ranks) > 1:
        store = _join_process_group(device, spec.rank, len(ranks), rendezvous)

    groups = {}
    for partition, nodes in leader.partitions.items():
        makes_audio = not topology.audio_nodes.isdisjoint(nodes)
        stream = open_stream(device, urgent=makes_audio)
        for size in sorted({leader.tp_sizes[node] for node in nodes}):
            key = (partition, size)
            if size == 1:
                groups[key] = TPGroup(stream)
                continue
            # Partitions run side by side on their streams, so no two may share a process group.
            process_group = dist.new_group(list(range(size)))
            if spec.rank < size:
                groups[key] = TPGroup(
                    stream,
                    Shard(spec.rank, size),
                    process_group,
                    dist.PrefixStore(str(key), store),
                    functools.partial(_send_call, send, ranks[1:size], key),
                )
    return groups


def _join_process_group(device: torch.device, rank: int, size: int, rendezvous: Path) -> dist.Store:
    # The ranks share a host, so they need only its loopback interface.
    loopback = "lo" if Path("/sys/class/net").exists() else "lo0"
    os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)
    store = dist.FileStore(str(rendezvous), size)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, world_size=size, rank=rank, store=store)
    return store


def _send_call(
    send: SendToRanks,
    ranks: list[str],
    group: tuple[str, int],
    method: int,
    arguments: tuple[Any, ...],
    tensors: list[TensorSpec],
) -> None:
    send(ranks, CallOnRanks(group, method, Payload(arguments), tensors))


def load_nodes(
    topology: Topology,
    worker: str,
    checkpoints: Mapping[str, Path],
    report: Callable[[str], None],
    tp_groups: TPGroups | None = None,
) -> dict[str, LoadedNode]:
    """A worker with several ranks must be given its `tp_groups`."""
    spec = topology.workers[worker]
    tp_groups = tp_groups or create_tp_groups(topology, worker, Path(), lambda ranks, call: None)
    shared: dict[Hashable, Any] = {}
    loaded = {}
    for partition, nodes in spec.partitions.items():
        for name in nodes:
            report(f"loading {name}")
            group = tp_groups[partition, spec.tp_sizes[name]]
            setup = topology.setup(name, checkpoints, worker=worker, tp_group=group, shared=shared)
            with group.stream.visit(), using(setup._paths.kernels):
                loaded[name] = LoadedNode.build(topology.nodes[name].component, setup)
    return loaded


def cache_bytes(nodes: Mapping[str, LoadedNode]) -> int:
    return sum(engine.cache.store.nbytes for engine in _engines_with_caches(nodes))


def grow_caches(nodes: Mapping[str, LoadedNode], factor: float) -> None:
    """Only before their graphs are captured."""
    if factor <= 1:
        return
    gc.collect()  # no context from the warm-up may outlive its pool
    for engine in _engines_with_caches(nodes):
        engine.grow_cache(factor)


def _engines_with_caches(nodes: Mapping[str, LoadedNode]) -> Iterator[AutoregressiveEngine]:
    for node in nodes.values():
        for engine in node.engines:
            if isinstance(engine, AutoregressiveEngine):
                yield engine
