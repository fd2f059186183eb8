"""What a topology will run, and where, in words."""

from typing import Any

from ..errors import CheckpointError
from ..graph.render import as_text
from ..model import EngineSettings
from .memory import PROCESS_BYTES, estimate, in_words, known_sizes, totals
from .resolved import Topology


def describe(topology: Topology) -> str:
    lines = [f"Model {topology.model_name}, serving {', '.join(topology.tasks)}", "", "Checkpoints"]
    lines += [f"  {name}: {location}" for name, location in topology.checkpoints.items()]
    lines += ["", "Placement"]
    for name, worker in topology.workers.items():
        lines.append(f"  worker {name} on {worker.device}")
        for partition, nodes in worker.partitions.items():
            lines.append(f"    partition {partition}")
            for node in nodes:
                settings = topology.settings[node].model_dump(exclude_none=True)
                lines.append(f"      node {node}: " + ", ".join(f"{key}={value}" for key, value in settings.items()))
    for name, walk in topology.model.walks(topology.tasks).items():
        lines += ["", f"Walk {name}", *(f"  {line}" for line in as_text(walk))]
    return "\n".join([*lines, "", "Memory estimate", *(f"  {line}" for line in _memory(topology))])


def _memory(topology: Topology) -> list[str]:
    processes = len(topology.workers) + 1
    lines, nodes = [f"{processes} processes: {in_words(processes * PROCESS_BYTES)}"], {}
    built: dict[str, Any] = {}
    for node in topology.placement:
        try:
            weights, cache = nodes[node] = estimate(topology, node, built)
            kind = "KV cache" if isinstance(topology.settings[node], EngineSettings) else "cache"
            lines.append(f"{node}: weights {in_words(weights)}" + f", {kind} {in_words(cache)}" * bool(cache))
        except CheckpointError as error:
            lines.append(f"{node}: unknown. {str(error).splitlines()[0]}")
    bound = "about" if len(nodes) == len(topology.nodes) and nodes != known_sizes(topology) else "at least"
    return lines + [
        f"total on {device}: {bound} {in_words(total)}" for device, total in totals(topology, nodes).items()
    ]
