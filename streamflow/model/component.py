"""The code and weights behind a node."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from pydantic import BaseModel, ConfigDict, Field, field_validator

from ..checkpoints import Weights
from ..checkpoints.configs import stored_dtype
from ..engines import AutoregressiveEngine, BatchedEngine, Job, KVCache, KVShape
from ..kernels.cpu import has_native_bfloat16

Dtype = Literal["auto", "checkpoint", "float32", "bfloat16", "float16"]


class NodeSettings(BaseModel):
    """What a topology may say under `nodes`. A component subclasses this to add its own keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    dtype: Dtype = "auto"
    max_batch: int | None = Field(None, ge=1)

    @field_validator("*", mode="wrap")
    @classmethod
    def _is_no_flag(cls, given: Any, convert: Callable[[Any], Any]) -> Any:
        if isinstance(given, bool) and not isinstance(convert(given), bool):  # YAML's `yes` and `on` would pass for 1
            raise ValueError("Expected a number, not a yes or no.")
        return convert(given)


class EngineSettings(NodeSettings):
    """For a node with an autoregressive engine."""

    kv_cache_tokens: int = Field(8192, ge=32)
    prefill_tokens: int = Field(256, ge=1)


@dataclass(frozen=True)
class Setup:
    """What a component is built from."""

    settings: Any
    device: torch.device
    checkpoints: Mapping[str, Path]
    """Those that the component names, in its order."""
    random_weights: bool = False
    estimating: bool = False
    """Whether this is for `Component.estimate`, before any weight has been downloaded."""

    def weights(self, checkpoint: str) -> Weights:
        folder = None if self.random_weights or self.estimating else self.checkpoints[checkpoint]
        return Weights(folder, self.dtype, torch.device("meta") if self.estimating else self.device)

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        if self.settings.dtype == "checkpoint":
            return next(map(stored_dtype, self.checkpoints.values()), torch.float32)
        if self.settings.dtype != "auto":
            return getattr(torch, self.settings.dtype)
        return torch.bfloat16 if self.device.type != "cpu" or has_native_bfloat16() else torch.float32

    def batched_engine(self, forward: Callable[..., Any]) -> BatchedEngine:
        # One such job keeps a CPU's cores busy, so batching there would only make the first of them late.
        return BatchedEngine(forward, self.device, self.settings.max_batch or (1 if self.device.type == "cpu" else 16))

    def cache_bytes(self, shape: KVShape) -> int:
        """What the cache of `autoregressive_engine` will take."""
        return shape.bytes_for(self.settings.kv_cache_tokens, self.dtype)

    def autoregressive_engine(
        self, forward: Callable[..., Any], shape: KVShape, **options: Any
    ) -> AutoregressiveEngine:
        settings: EngineSettings = self.settings
        cache = KVCache(shape, settings.kv_cache_tokens, self.dtype, self.device)
        return AutoregressiveEngine(
            forward, cache, max_batch=settings.max_batch or 32, prefill_tokens=settings.prefill_tokens, **options
        )


class Memory(NamedTuple):
    """Bytes."""

    weights: int = 0
    cache: int = 0


@dataclass(slots=True)
class Call:
    """What an op knows of its request. One object lasts for all the firings of one stage of one Walk."""

    params: Any
    seed: int
    """Derived from the request's seed and the node's name."""
    index: int = 0
    """How many times this stage has fired before."""
    state: dict[str, Any] = field(default_factory=dict)
    finished: bool = False

    def finish(self) -> None:
        """Make this firing the last. Upstream stages that nobody else reads are cancelled."""
        self.finished = True


class Component:
    """Built once, in the worker that hosts its node. Its `@op` methods must keep per-request state in the `Call`."""

    Settings: ClassVar[type[NodeSettings]] = NodeSettings
    checkpoints: ClassVar[tuple[str, ...]] = ()
    """Which of the model's checkpoints it reads."""

    def __init__(self, setup: Setup) -> None:
        self.settings = setup.settings

    @classmethod
    def estimate(cls, setup: Setup) -> Memory:
        """Its memory, from checkpoints fetched without their weights."""
        return Memory()

    def facts(self) -> dict[str, Any]:
        """Plain data learnt from the checkpoint, for tasks to validate requests against."""
        return {}

    def warm_up(self) -> Iterable[Job]:
        """Jobs that meet each shape once, so that no request pays for a first use."""
        return ()
