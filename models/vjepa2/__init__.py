"""V-JEPA 2: a video encoder with a masked predictor, and the action-conditioned world model."""

from .graph import MODEL
from .world_graph import MODEL as ACTION_CONDITIONED

__all__ = ["ACTION_CONDITIONED", "MODEL"]
