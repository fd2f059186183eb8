"""Orpheus: a Llama that writes SNAC's codes, and SNAC's decoder."""

from .graph import MODEL

__all__ = ["MODEL"]
