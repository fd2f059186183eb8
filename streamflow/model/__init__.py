"""What a model family gives the runtime: components that hold weights, and tasks that choose Walks."""

from ..errors import suggest
from .component import Call, Component, EngineSettings, Memory, NodeSettings, Setup
from .kinds import OPENAI_VOICES, AudioKind, Kind, TextKind
from .task import Model, Params, Request, Task

__all__ = [
    "OPENAI_VOICES",
    "AudioKind",
    "Call",
    "Component",
    "EngineSettings",
    "Kind",
    "Memory",
    "Model",
    "NodeSettings",
    "Params",
    "Request",
    "Setup",
    "Task",
    "TextKind",
    "suggest",
]
