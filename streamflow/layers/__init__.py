"""Layers that model families share. Each takes its tensors from a `Weights` as it is built, and is then a function."""

from .basic import Embedding, LayerNorm, Linear, RMSNorm
from .convolution import Conv1d
from .decoder import Decoder, DecoderConfig
from .rotary import Rotary

__all__ = ["Conv1d", "Decoder", "DecoderConfig", "Embedding", "LayerNorm", "Linear", "RMSNorm", "Rotary"]
