"""Builds a worker's nodes from their checkpoints, and sizes their KV caches."""

import gc
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..engines import AutoregressiveEngine
from ..engines.lanes import open_lane
from ..engines.team import Team
from ..kernels.choice import using
from ..kernels.collectives import Shard
from ..model import Component
from ..topology import Topology
from ..topology.memory import estimate_from


def estimate_components(topology: Topology, worker: str, configs: Mapping[str, Path]) -> dict[str, list[int]]:
    shared: dict[Any, Any] = {}
    return {
        node: list(estimate_from(topology, node, configs, worker, shared)) for node in topology.workers[worker].nodes
    }


def form_teams(
    topology: Topology, worker: str, meeting_place: Path, send: Callable[[list[str], list[Any]], None]
) -> dict[tuple[str, int], Team]:
    """One for each partition and `tp_size` that the worker has a part in. It waits for the other ranks."""
    own = topology.workers[worker]
    leader = topology.workers[own.leader]
    device, ranks = torch.device(own.device), topology.ranks_of(own.leader)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if len(ranks) > 1:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # the ranks share a host
            os.environ.setdefault(name, "lo" if Path("/sys/class/net").exists() else "lo0")
        store = dist.FileStore(str(meeting_place), len(ranks))
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", None, None, len(ranks), own.rank, store)

    def sender(key: tuple[str, int]) -> Callable[[list[Any]], None]:
        return lambda order: send(ranks[1 : key[1]], ["order", key, *order])

    teams = {}
    for partition, nodes in leader.partitions.items():
        lane = open_lane(device, urgent=not topology.audio_nodes.isdisjoint(nodes))
        for size in sorted({leader.tp_sizes[node] for node in nodes}):
            # Partitions run side by side on their lanes, so no two may share a group.
            key, group = (partition, size), dist.new_group(list(range(size))) if size > 1 else None
            if group is None:
                teams[key] = Team(lane)
            elif own.rank < size:
                teams[key] = Team(lane, Shard(own.rank, size), group, dist.PrefixStore(str(key), store), sender(key))
    return teams


def load_components(
    topology: Topology,
    worker: str,
    checkpoints: Mapping[str, Path],
    report: Callable[[str], None],
    teams: Mapping[tuple[str, int], Team] | None = None,
) -> dict[str, Component]:
    """A worker with several ranks must be given its `teams`."""
    teams = teams or form_teams(topology, worker, Path(), lambda ranks, order: None)
    components, shared = {}, dict[Any, Any]()
    for partition, nodes in topology.workers[worker].partitions.items():
        for name in nodes:
            report(f"loading {name}")
            team = teams[partition, topology.workers[worker].tp_sizes[name]]
            setup = topology.setup(name, checkpoints, worker=worker, team=team, shared=shared)
            with team.lane.visit(), using(setup._paths.kernels):
                components[name] = topology.nodes[name].component(setup)
    return components


def cache_bytes(components: Mapping[str, Component]) -> int:
    return sum(engine.cache.store.nbytes for component in components.values() for engine in _with_caches(component))


def grow_caches(components: Mapping[str, Component], factor: float) -> None:
    """Only before their graphs are captured."""
    if factor <= 1:
        return
    gc.collect()  # no context from the warm-up may outlive its pool
    for component in components.values():
        for engine in _with_caches(component):
            engine.grow_cache(factor)


def _with_caches(component: Component) -> list[AutoregressiveEngine]:
    return [engine for engine in component._built_from._engines if isinstance(engine, AutoregressiveEngine)]
