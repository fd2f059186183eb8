"""A voice assistant from three published models: Whisper, an LLM and Piper."""

from .graph import MODEL

__all__ = ["MODEL"]
