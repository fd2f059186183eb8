"""The optional C kernels.

Each has a torch twin, for other devices and dtypes and for installs with no compiler.
"""

from typing import Any

import torch
from torch import Tensor

from . import choice, library

NARROW = torch.bfloat16
"""Each kernel is told whether its tensors are this, or float32."""
_DTYPES = torch.float32, NARROW

kernels: Any = library.kernels
"""None if they are not built.

They write past torch's dispatcher, so whatever traces a step must unset this.
"""


def takes(x: Tensor) -> bool:
    return x.dtype in _DTYPES and x.is_cpu and choice.active.fused == "c" and kernels is not None


def row_stride(heads: Tensor) -> int:
    """For [rows, heads, size], the distance between rows; 0 if the C kernels cannot read it."""
    if not takes(heads):
        return 0
    row, head, element = heads.stride()
    return row if element == 1 and head == heads.shape[2] else 0
