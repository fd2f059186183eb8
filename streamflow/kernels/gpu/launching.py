"""The one place where kernels are launched.

Kernels write past torch's dispatcher, so a tracer must watch here too.
"""

from typing import Any

import triton
from torch import Tensor

from ..compilation import note_compilation

# Triton calls this before it compiles any kernel, ours or a model's own.
triton.knobs.runtime.jit_cache_hook = lambda **details: note_compilation()


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: object) -> None:
    """Launches a kernel whose first argument is a tensor.

    On the meta device nothing runs, since only the tensors' sizes are wanted.
    """
    if all(grid) and not arguments[0].is_meta:
        kernel[grid](*arguments, **constants)


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_2(count: int) -> int:
    """Returns the smallest power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


def dense_heads(heads: Tensor) -> Tensor:
    """Makes each row of [rows, heads, size] contiguous.

    The rows may stay apart, as they are in a slice of a fused projection.
    """
    return heads if heads.stride()[1:] == (heads.shape[2], 1) else heads.contiguous()
