"""A streaming runtime for composite multimodal models."""

from .client.pipeline import Pipeline
from .client.remote import Client
from .client.requests import Output, Response
from .errors import (
    CheckpointError,
    GraphError,
    RequestError,
    StreamflowError,
    TopologyError,
    UnavailableError,
)
from .media.audio import Audio

__all__ = [
    "Audio",
    "CheckpointError",
    "Client",
    "GraphError",
    "Output",
    "Pipeline",
    "RequestError",
    "Response",
    "StreamflowError",
    "TopologyError",
    "UnavailableError",
]
