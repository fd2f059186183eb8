"""The one place where kernels are launched. They write past torch's dispatcher, so a tracer must watch here too."""

from typing import Any

from torch import Tensor


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    if all(grid):
        kernel[grid](*arguments, **constants)


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int) -> int:
    """The least that is no smaller."""
    return 1 << max(count - 1, 0).bit_length()


def dense_heads(heads: Tensor) -> Tensor:
    """[rows, heads, size] in which only the rows may be apart, as they are in a slice of a fused projection."""
    return heads if heads.stride()[1:] == (heads.shape[2], 1) else heads.contiguous()
