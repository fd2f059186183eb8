"""What a topology will run, and where, in words."""

import itertools
from typing import Any

from ..errors import CheckpointError
from ..graph import Walk
from ..graph.render import as_text
from ..graph.streams import Source, Stage
from ..graph.walk import Edge
from ..model import EngineSettings, Memory
from ..transport.device_arena import DEVICE_ARENA_BYTES
from .graph_memory import estimate_graphs
from .memory import PROCESS_BYTES, estimate, in_words, known_needs, totals
from .resolved import Topology, placed


def describe(topology: Topology) -> str:
    lines = [f"Model {topology.model_name}, serving {', '.join(topology.tasks)}", "", "Checkpoints"]
    lines += [f"  {name}: {location}" for name, location in topology.checkpoints.items()]
    lines += ["", "Placement"]
    for name, worker in topology.workers.items():
        lines.append(f"  worker {name} on {_device(topology, worker.host, worker.device)}")
        for partition, nodes in worker.partitions.items():
            lines.append(f"    partition {partition}")
            for node in nodes:
                settings = topology.settings[node].model_dump(exclude_none=True) | {
                    "tp_size": worker.tp_sizes[node]
                }
                lines.append(
                    f"      node {node}: "
                    + ", ".join(f"{key}={value}" for key, value in settings.items())
                )
    for name, walk in topology.model.walks(topology.tasks).items():
        edges = as_text(walk, lambda edge: _transports(topology, walk, edge))  # noqa: B023
        lines += ["", f"Walk {name}", *(f"  {line}" for line in edges)]
    return "\n".join([*lines, "", "Memory estimate", *(f"  {line}" for line in _memory(topology))])


def _device(topology: Topology, host: str, device: str) -> str:
    return f"{device} of host {host}" if len(topology.hosts) > 1 else device


def _transports(topology: Topology, walk: Walk, edge: Edge) -> str:
    """With replicas there may be several.

    An input is taken to come from the front, as all but kept ones do.
    """

    def places(stage: Stage) -> list[str | None]:
        in_front = stage.node is None or isinstance(stage, Source)
        return [None] if in_front else [*topology.replicas[placed(topology.placement, walk, stage)]]

    writers = places(edge.writer)
    readers = places(edge.reader)
    if writers == readers:
        return "reference"
    return " or ".join(
        dict.fromkeys(_transport(topology, *ends) for ends in itertools.product(writers, readers))
    )


def _transport(topology: Topology, *ends: str | None) -> str:
    if len(topology.hosts) > 1 and len({end and topology.workers[end].host for end in ends}) > 1:
        return "Mooncake" if topology.between_hosts == "mooncake" else "nng over TCP with TLS"
    return "CUDA IPC" if set(ends) <= set(topology.ipc_workers) else "shared memory"


def _memory(topology: Topology) -> list[str]:
    processes = len(topology.workers) + 1
    lines = [f"{processes} processes: {in_words(processes * PROCESS_BYTES)}"]
    needs: dict[str, dict[str, Memory]] = {name: {} for name in topology.workers}
    built: dict[str, Any] = {}
    for name, worker in topology.workers.items():
        for node in worker.nodes:
            label = (
                f"{node} in {name}"
                if sum(node in each.nodes for each in topology.workers.values()) > 1
                else node
            )
            try:
                weights, cache = needs[name][node] = estimate(topology, node, built, name)
                kind = (
                    "KV cache" if isinstance(topology.settings[node], EngineSettings) else "cache"
                )
                lines.append(
                    f"{label}: weights {in_words(weights)}"
                    + f", {kind} {in_words(cache)}" * bool(cache)
                )
            except CheckpointError as error:
                lines.append(f"{label}: unknown. {str(error).splitlines()[0]}")
    complete = all(
        len(needs[name]) == len(worker.nodes) for name, worker in topology.workers.items()
    )
    bound = "about" if complete and needs != known_needs(topology) else "at least"
    sums = {host: totals(topology, host, needs) for host in topology.hosts}
    for name, worker in topology.workers.items():
        if worker.device != "cpu":
            pools, workspaces, unknown = estimate_graphs(topology, name)
            workspaces += DEVICE_ARENA_BYTES if name in topology.ipc_workers else 0
            line = (
                f"worker {name}: graph pools {in_words(pools)}, workspaces {in_words(workspaces)}"
            )
            if unknown:
                line += f", not counting {', '.join(unknown)}"
                bound = "at least"
            lines.append(line)
            sums[worker.host][worker.device] = (
                sums[worker.host].get(worker.device, 0) + pools + workspaces
            )
    return lines + [
        f"total on {_device(topology, host, device)}: {bound} {in_words(total)}"
        for host, devices in sums.items()
        for device, total in devices.items()
    ]
