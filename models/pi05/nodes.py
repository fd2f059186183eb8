"""The nodes that hold weights."""

from collections.abc import Generator, Iterator
from typing import Any

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from streamflow import RequestError, StreamflowError
from streamflow.engines import Extended, Job, KVContext
from streamflow.graph import op
from streamflow.model import Call, Component, EngineSettings, Memory, Setup

from . import networks
from .checkpoint import CHECKPOINT, Config, load_part


class Vision(Component):
    checkpoints = (CHECKPOINT,)
    shardable = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._size = Config(setup).vision.image_size
        self.engine = setup.batched_engine(load_part(setup, "vision", networks.Vision))

    @classmethod
    def estimate(cls, setup: Setup) -> Memory:
        load_part(setup, "vision", networks.Vision)
        return setup.memory()

    def facts(self) -> dict[str, Any]:
        return {"image_size": self._size}

    def warm_up(self) -> Iterator[Job]:
        yield self.engine.run(torch.zeros(3, self._size, self._size))

    @op()
    def see(self, call: Call, cameras: Tensor) -> Generator[list[Job], list[Tensor], Tensor]:
        """A job for each camera, so that robots with different numbers of them share a batch."""
        return torch.cat((yield list(map(self.engine.run, cameras))))


class GemmaSettings(EngineSettings):
    max_batch: int | None = Field(16, ge=1)
    kv_cache_tokens: int = Field(16384, ge=32)
    prefill_tokens: int = Field(4096, ge=1)


class Prefix(Component):
    Settings = GemmaSettings
    checkpoints = (CHECKPOINT,)
    shardable = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._sizes = Config(setup).prefix
        model = load_part(setup, "prefix", networks.Prefix)
        self._blank = torch.zeros(1, self._sizes.width, dtype=setup.dtype)
        self.engine = setup.autoregressive_engine(model, model.kv_shape)

    @classmethod
    def estimate(cls, setup: Setup) -> Memory:
        return setup.memory(load_part(setup, "prefix", networks.Prefix).kv_shape)

    def warm_up(self) -> Iterator[Job]:
        yield self._extend(self._blank, [0] * 24)

    @op()
    def read(
        self, call: Call, patches: Tensor, tokens: list[int]
    ) -> Generator[Job, Extended, KVContext]:
        if max(tokens) >= self._sizes.vocabulary:
            raise RequestError(
                f"The token {max(tokens)} is not among the model's {self._sizes.vocabulary}.",
                "tokens",
            )
        return (yield self._extend(patches, tokens)).context

    def _extend(self, patches: Tensor, tokens: list[int]) -> Job:
        rows = {
            "ids": [networks.A_PATCH] * len(patches) + tokens,
            "patches": F.pad(patches, (0, 0, 0, len(tokens))),
        }
        return self.engine.extend(None, rows, causal=False)


class ExpertSettings(GemmaSettings):
    prefill_tokens: int = Field(1024, ge=1)
    steps: int | None = Field(None, ge=1, le=1000)


def _load_expert(setup: Setup) -> tuple[networks.Expert, int]:
    steps = setup.settings.steps or Config(setup).steps
    return load_part(
        setup, "expert", lambda weights, config: networks.Expert(weights, config, steps)
    ), steps


class Expert(Component):
    Settings = ExpertSettings
    checkpoints = (CHECKPOINT,)
    shardable = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        (model, self._steps) = _load_expert(setup)
        config = Config(setup)
        self._shape = config.chunk, config.action_width
        self.engine = setup.autoregressive_engine(model, model.kv_shape, row_outputs=("actions",))

    @classmethod
    def estimate(cls, setup: Setup) -> Memory:
        return setup.memory(_load_expert(setup)[0].kv_shape)

    def facts(self) -> dict[str, Any]:
        return {"noise_shape": list(self._shape), "flow_steps": self._steps}

    def warm_up(self) -> Iterator[Job]:
        yield self._extend(torch.zeros(self._shape), None, 0)

    @op(outputs=2)
    def denoise(
        self, call: Call, actions: Tensor, prefix: KVContext
    ) -> Generator[Job, Extended, tuple[Any, ...]]:
        extended = yield self._extend(actions, prefix, call.index)
        return extended.outputs["actions"], extended.context

    @op()
    def deliver(self, call: Call, actions: Tensor) -> Generator[Any, Tensor, Tensor]:
        if not (actions := (yield self.engine.fetch(actions))).isfinite().all():
            raise StreamflowError("The actions are not finite, so none are given.")
        return actions

    def _extend(self, actions: Tensor, prefix: KVContext | None, turn: int) -> Job:
        return self.engine.extend(
            prefix, {"actions": actions, "turns": [turn] * len(actions)}, causal=False, keep=False
        )
