"""A topology with every default filled in and every name checked."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..engines.lanes import Lane
from ..graph import Node
from ..model import AudioKind, Kind, Model, NodeSettings, Setup, TextKind
from ..model.registry import find_model


class Worker(NamedTuple):
    device: str
    threads: int | None
    partitions: dict[str, list[str]]
    """The nodes of each."""
    kv_memory: float
    cuda_ipc: bool


@dataclass(frozen=True)
class Topology:
    model_name: str
    tasks: list[str]
    checkpoints: dict[str, str]
    workers: dict[str, Worker]
    settings: dict[str, NodeSettings]
    random_weights: bool = False

    @cached_property
    def model(self) -> Model:
        return find_model(self.model_name)

    @cached_property
    def nodes(self) -> dict[str, Node]:
        """Those that the tasks use. No other is loaded."""
        return self.model.nodes(self.tasks)

    @cached_property
    def placement(self) -> dict[str, str]:
        """Each node's worker."""
        return {
            node: name
            for name, worker in self.workers.items()
            for nodes in worker.partitions.values()
            for node in nodes
        }

    @cached_property
    def ipc_workers(self) -> list[str]:
        """Those that pass tensors to each other in GPU memory."""
        able = [name for name, worker in self.workers.items() if worker.device != "cpu" and worker.cuda_ipc]
        return able if len(able) > 1 else []

    @cached_property
    def audio_nodes(self) -> set[str]:
        """Those that lead to sound and to no text. A listener notices when they are late."""

        def leading_to(kind: type[Kind]) -> set[str]:
            return {
                node.name
                for task in map(self.model.tasks.__getitem__, self.tasks)
                for walk in task.walks
                for output in walk.outputs
                if isinstance(task.outputs.get(output), kind)
                for node in walk._nodes_behind(output)
            }

        return leading_to(AudioKind) - leading_to(TextKind)

    def fetch(self, checkpoint: str, *, weights: bool) -> Path:
        kind = self.model.checkpoints[checkpoint]
        made_up = self.random_weights and kind.builds_without_weights
        return kind.fetch(self.checkpoints[checkpoint], weights=weights and not made_up)

    def setup(
        self,
        node: str,
        folders: Mapping[str, Path],
        *,
        estimating: bool = False,
        lane: Lane | None = None,
        shared: dict[Any, Any] | None = None,
    ) -> Setup:
        """`shared` is one dict for all the nodes of a worker."""
        device = torch.device(self.workers[self.placement[node]].device)
        own = {name: folders[name] for name in self.nodes[node].component.checkpoints}
        return Setup(
            self.settings[node], device, own, self.random_weights, estimating, lane, {} if shared is None else shared
        )

    def to_json(self) -> list[Any]:
        settings = {name: values.model_dump(mode="json") for name, values in self.settings.items()}
        return [self.model_name, self.tasks, self.checkpoints, self.workers, settings, self.random_weights]

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Topology":
        model_name, tasks, checkpoints, workers, settings, random_weights = fields
        nodes = find_model(model_name).nodes(tasks)
        return cls(
            model_name,
            tasks,
            checkpoints,
            {name: Worker(*worker) for name, worker in workers.items()},
            {name: nodes[name].component.Settings.model_validate(values) for name, values in settings.items()},
            random_weights,
        )
