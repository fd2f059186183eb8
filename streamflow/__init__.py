"""A streaming runtime for composite multimodal models."""

from .api.client import Client
from .api.pipeline import Pipeline
from .api.requests import Output, Response
from .audio import Audio
from .errors import CheckpointError, GraphError, RequestError, StreamflowError, TopologyError, UnavailableError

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
