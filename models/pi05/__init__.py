"""pi0.5: from camera images, a task and a robot's state to a chunk of actions."""

from .graph import MODEL

__all__ = ["MODEL"]
