"""Operators on an edge that regroup its items into chunks.

Subclass `ChunkPolicy` to write another.
"""

from .base import Backlog, Chunk, ChunkPolicy, Cut
from .clauses import Clauses
from .windows import ContextWindow, Fixed, Gather, Ramp, Repeat, SlidingWindow

__all__ = [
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
