"""A worker's nodes, from their checkpoints to the point where no request will pay for a first use."""

import gc
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from ..engines import AutoregressiveEngine
from ..engines.lanes import open_lane
from ..kernels.choice import using
from ..model import Component
from ..topology import Topology


def estimate_components(topology: Topology, worker: str, configs: dict[str, Path]) -> dict[str, list[int]]:
    shared: dict[Any, Any] = {}
    return {
        name: list(
            topology.nodes[name].component.estimate(topology.setup(name, configs, estimating=True, shared=shared))
        )
        for name, place in topology.placement.items()
        if place == worker
    }


def load_components(
    topology: Topology, worker: str, checkpoints: Mapping[str, Path], report: Callable[[str], None]
) -> dict[str, Component]:
    device = torch.device(topology.workers[worker].device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    components, shared = {}, dict[Any, Any]()
    for nodes in topology.workers[worker].partitions.values():
        lane = open_lane(device, urgent=not topology.audio_nodes.isdisjoint(nodes))
        for name in nodes:
            report(f"loading {name}")
            setup = topology.setup(name, checkpoints, lane=lane, shared=shared)
            with lane.visit(), using(setup._paths.kernels):
                components[name] = topology.nodes[name].component(setup)
    torch.cuda.empty_cache()  # of what loading needed, which would otherwise count as taken
    return components


def warm_up(component: Component) -> None:
    """On a GPU, each job's step is also captured at every batch size."""
    setup = component._built_from
    for engine in setup._engines:
        engine.runner.rehearsing = True
    try:
        with setup._lane.visit():
            for job in component.warm_up():
                job.run_alone()
    finally:
        for engine in setup._engines:
            engine.runner.rehearsing = False


def cache_bytes(components: Mapping[str, Component]) -> int:
    return sum(engine.cache.nbytes for component in components.values() for engine in _with_caches(component))


def grow_caches(components: Mapping[str, Component], factor: float) -> None:
    if factor <= 1:
        return
    gc.collect()  # no context from the warm-up may outlive its pool
    for component in components.values():
        if engines := _with_caches(component):
            for engine in engines:
                engine.grow_cache(factor)
            warm_up(component)  # its graphs held the old addresses


def _with_caches(component: Component) -> list[AutoregressiveEngine]:
    return [engine for engine in component._built_from._engines if isinstance(engine, AutoregressiveEngine)]
