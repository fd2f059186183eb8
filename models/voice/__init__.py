"""A voice assistant from three published models: Whisper listens, an LLM thinks and Piper
speaks.
"""

from .graph import MODEL

__all__ = ["MODEL"]
