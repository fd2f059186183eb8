"""Gives access to the optional C kernels, and says which tensors they can read.

Each kernel has a torch fallback, for other devices and dtypes and for installs with no compiler.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import choice, library
from .cpu import widest_vectors

BF16 = torch.bfloat16
"""Each kernel has a flag, `narrow`, that says whether its tensors are bfloat16 or float32."""
_DTYPES = (torch.float32, BF16)

kernels: Any = library.kernels
"""The extension module, or None if it is not built.

The kernels write past torch's dispatcher, so whatever traces a step must set this to None.
"""


def run_eagerly(function: Callable[..., None], *tensors: Tensor) -> None:
    """Calls a function that reads its tensors' values, and writes its result into one of them.

    A step that is being recorded keeps the call whole, so that each replay makes it again.
    """
    if hasattr(kernels, "run_eagerly"):
        kernels.run_eagerly(function, *tensors)
    else:
        function(*tensors)


def supports(x: Tensor) -> bool:
    """Whether the C kernels are in use, and handle this tensor's dtype and device."""
    return x.dtype in _DTYPES and x.is_cpu and choice.active.fused == "c" and kernels is not None


def can_multiply(weight: Tensor) -> bool:
    """Whether the C products take rows with the dtype and device of `weight`."""
    return supports(weight) and widest_vectors().startswith("AVX")


def row_stride(heads: Tensor) -> int:
    """Returns the row stride of [rows, heads, size], or 0 if the C kernels cannot read it."""
    if not supports(heads):
        return 0
    row, head, element = heads.stride()
    return row if element == 1 and head == heads.shape[2] else 0
