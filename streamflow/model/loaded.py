"""A node once it is built: what the runtime needs to know of it besides its ops."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from ..engines import Engine
from ..engines.device.cuda_graphs import FastPaths
from ..engines.device.streams import DeviceStream
from .component import Component, EngineSettings, NodeSettings, Setup


def lowers_loops(settings: NodeSettings) -> bool:
    return not isinstance(settings, EngineSettings) or settings.lower_loops


@dataclass(frozen=True)
class LoadedNode:
    component: Component
    setup: Setup

    @classmethod
    def build(cls, component_class: Callable[[Setup], Component], setup: Setup) -> Self:
        return cls(component_class(setup), setup)

    @property
    def engines(self) -> list[Engine[Any]]:
        """The engines that the node made. One that several nodes share belongs to the first."""
        return self.setup._engines

    @property
    def stream(self) -> DeviceStream:
        """The stream of the node's partition."""
        return self.setup._stream

    @property
    def rank(self) -> int:
        """This process's rank in the node's tensor-parallel group."""
        return self.setup._tp_group.shard.rank

    @property
    def fast_paths(self) -> FastPaths:
        """The fast paths that the node's settings ask for."""
        return self.setup._paths
