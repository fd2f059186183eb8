"""Attention over paged keys and values, by FlashInfer, our Triton kernels or torch."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import choice
from .base import BLANK_PAGE, Attend, Backend, Plan, Span, Stage, integers
from .dense import attend_to_all
from .flashinfer import FlashInferBackend
from .portable import TorchBackend, attend_within_pages, shape_class
from .triton import TritonBackend

__all__ = [
    "BLANK_PAGE",
    "Attend",
    "Backend",
    "Plan",
    "Span",
    "Stage",
    "attend_to_all",
    "backend",
    "checked",
    "integers",
    "plainly",
    "shape_class",
    "within_pages",
]


def backend(name: str, device: torch.device) -> Backend:
    if name == "flashinfer":
        return FlashInferBackend(device)
    return TritonBackend() if name == "triton" else TorchBackend()


def within_pages(
    pages: int, queries: int, length: int, first: Tensor | None, device: torch.device
) -> Attend:
    """Causal, with each sequence in one page and hidden before its `first` entry.

    It needs no plan from the host.
    """
    plain = functools.partial(attend_within_pages, pages, queries, length, first, device)
    if choice.active.attention == "torch":
        return checked(plain(), plain)
    return checked(
        functools.partial(choice.triton_kernels().attend, length=length, first=first), plain
    )


def plainly(spans: Sequence[Span], page_size: int, device: torch.device) -> Attend:
    """The reference, with no regard for speed."""
    return (
        TorchBackend().plan(spans, page_size, lambda host: lambda: host.to(device), False).begin()
    )


def checked(fast: Attend, begin_plain: Callable[[], Attend]) -> Attend:
    """`fast`, or while kernels are being compared, both."""
    if not choice.active.compare:
        return fast
    plain = begin_plain()
    name = "attention" if choice.active.attention != "torch" else "attend_in_c"
    return lambda *arguments: choice.compared(
        name, lambda: fast(*arguments), lambda: plain(*arguments)
    )
