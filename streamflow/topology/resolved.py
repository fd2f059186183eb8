"""A topology with every default filled in and every name checked."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..graph import Node
from ..model import Model, NodeSettings, Setup
from ..model.registry import find_model


class Worker(NamedTuple):
    device: str
    threads: int | None
    partitions: dict[str, list[str]]
    """The nodes of each."""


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

    def fetch(self, checkpoint: str, *, weights: bool) -> Path:
        kind = self.model.checkpoints[checkpoint]
        made_up = self.random_weights and kind.builds_without_weights
        return kind.fetch(self.checkpoints[checkpoint], weights=weights and not made_up)

    def setup(self, node: str, folders: Mapping[str, Path], *, estimating: bool = False) -> Setup:
        device = torch.device(self.workers[self.placement[node]].device)
        own = {name: folders[name] for name in self.nodes[node].component.checkpoints}
        return Setup(self.settings[node], device, own, self.random_weights, estimating)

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
