"""Engines batch the tensor work of many requests. An op yields a job and is resumed with its result."""

from .autoregressive import AutoregressiveEngine, Extended, TokenStep
from .base import Engine, Job
from .batched import BatchedEngine, Buckets
from .kv_cache import KVCache, KVContext, KVShape
from .sampling import Sampling, derive_seed

__all__ = [
    "AutoregressiveEngine",
    "BatchedEngine",
    "Buckets",
    "Engine",
    "Extended",
    "Job",
    "KVCache",
    "KVContext",
    "KVShape",
    "Sampling",
    "TokenStep",
    "derive_seed",
]
