"""The optional C kernels. Each has a torch twin, for other devices and dtypes and for installs with no compiler."""

import importlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import choice

NARROW = torch.bfloat16
"""Each kernel is told whether its tensors are this, or float32."""
_DTYPES = torch.float32, NARROW


def _load() -> Any:
    # Only under this name is torch's OpenMP runtime ours too. A second thread pool would fight the first.
    if not (Path(torch.__file__).parent / "lib/libgomp.so.1").exists():
        return None
    try:
        return importlib.import_module("._native", __package__)
    except ImportError:
        return None


kernels = _load()
"""None if they are not built. They write past torch's dispatcher, so whatever traces a step must unset this."""


def takes(x: Tensor) -> bool:
    return x.dtype in _DTYPES and x.is_cpu and choice.active.fused == "c" and kernels is not None


def row_stride(heads: Tensor) -> int:
    """For [rows, heads, size], the distance between rows; 0 if the C kernels cannot read it."""
    if not takes(heads):
        return 0
    row, head, element = heads.stride()
    return row if element == 1 and head == heads.shape[2] else 0
