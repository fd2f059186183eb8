"""What a topology will run, and where, in words."""

import torch

from ..errors import CheckpointError
from ..graph.render import as_text
from ..model import Memory, Setup
from .resolved import Topology

_PROCESS_BYTES = 400e6
"""Roughly what Python, torch, tokenizers and one step's activations take in a process."""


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


def estimate(topology: Topology, node: str) -> Memory:
    """Fetches configs only."""
    component = topology.nodes[node].component
    checkpoints = {
        name: topology.model.checkpoints[name].fetch(topology.checkpoints[name], weights=False)
        for name in component.checkpoints
    }
    device = torch.device(topology.workers[topology.placement[node]].device)
    return component.estimate(Setup(topology.settings[node], device, checkpoints))


def _memory(topology: Topology) -> list[str]:
    processes = len(topology.workers) + 1
    totals = {"cpu": processes * _PROCESS_BYTES}
    lines, complete = [f"{processes} processes: {_size(totals['cpu'])}"], True
    for node, worker in topology.placement.items():
        try:
            memory = estimate(topology, node)
        except CheckpointError as error:
            lines.append(f"{node}: unknown. {str(error).splitlines()[0]}")
            complete = False
            continue
        device = topology.workers[worker].device
        totals[device] = totals.get(device, 0) + sum(memory)
        lines.append(
            f"{node}: weights {_size(memory.weights)}" + f", KV cache {_size(memory.cache)}" * bool(memory.cache)
        )
    bound = "about" if complete else "at least"
    return lines + [f"total on {device}: {bound} {_size(total)}" for device, total in totals.items()]


def _size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
