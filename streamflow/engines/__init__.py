"""Engines batch the tensor work of many requests. An op yields a job and is resumed with its result."""

from .autoregressive import AutoregressiveEngine, Extended
from .base import Engine, Job
from .batched import BatchedEngine, Buckets
from .kv_cache import KVCache, KVContext
from .kv_store import KVShape
from .later import Later
from .offloading import offload
from .sampling import Sampling, derive_seed, remember
from .token_step import TokenStep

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
    "Later",
    "Sampling",
    "TokenStep",
    "derive_seed",
    "offload",
    "remember",
]
