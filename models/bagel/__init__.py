"""BAGEL: one transformer that reads text and images, and writes either."""

from .graph import MODEL

__all__ = ["MODEL"]
