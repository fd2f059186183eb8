"""Finding checkpoints, and reading their tensors strictly."""

from .configs import read_config, read_tokenizer
from .formats import CheckpointFormat, TransformersFolder, hub_errors
from .weights import Weights

__all__ = ["CheckpointFormat", "TransformersFolder", "Weights", "hub_errors", "read_config", "read_tokenizer"]
