"""Operators on an edge that regroup its items into chunks.

Subclass `ChunkPolicy` to write another.
"""

from .base import Backlog, Chunk, ChunkPolicy, Cut
from .clauses import Clauses
from .windows import Arrived, ContextWindow, Fixed, Gather, Ramp, Repeat, SlidingWindow

__all__ = [
    "Arrived",
    "Backlog",
    "Chunk",
    "ChunkPolicy",
    "Clauses",
    "ContextWindow",
    "Cut",
    "Fixed",
    "Gather",
    "Ramp",
    "Repeat",
    "SlidingWindow",
]
