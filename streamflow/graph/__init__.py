"""Describing a model: nodes, the streams between them, and the named Walks over those.

A subgraph is a function from streams to streams. Calling it only records wiring; nothing here runs
a model.
"""

from .combinators import Loop, Parallel, Sequential, Turn
from .nodes import Items, Node, op
from .streams import Stream
from .walk import Keep, Visit, Walk

__all__ = [
    "Items",
    "Keep",
    "Loop",
    "Node",
    "Parallel",
    "Sequential",
    "Stream",
    "Turn",
    "Visit",
    "Walk",
    "op",
]
