"""What a model family gives the runtime: components that hold weights, and tasks that choose Walks."""

from ..errors import suggest
from ..pictures import Video, read_image
from .component import Call, Component, Dtype, EngineSettings, Memory, NodeSettings, Setup
from .kinds import OPENAI_VOICES, AudioKind, Kind, TextKind
from .messages import MediaPart, MessagesKind
from .task import Model, Params, Request, Task

__all__ = [
    "OPENAI_VOICES",
    "AudioKind",
    "Call",
    "Component",
    "Dtype",
    "EngineSettings",
    "Kind",
    "MediaPart",
    "Memory",
    "MessagesKind",
    "Model",
    "NodeSettings",
    "Params",
    "Request",
    "Setup",
    "Task",
    "TextKind",
    "Video",
    "read_image",
    "suggest",
]
