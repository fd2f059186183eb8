"""Chooses which implementation of each operation a step uses: C, Triton or torch."""

import contextlib
import functools
import importlib.util
import logging
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal, TypeVar, cast

import torch

from . import library

KernelsName = Literal["auto", "triton", "torch"]
AttentionName = Literal["auto", "flashinfer", "triton", "torch"]
_FusedBackend = Literal["c", "triton", "torch"]
_AttentionBackend = Literal["flashinfer", "triton", "torch"]

Compare = Callable[[str, Callable[[], Any], Callable[[], Any]], Any]
"""(an operation's name, its fast form, its plain form) -> the plain form's result."""

_GPU_FUSED_ORDER: tuple[_FusedBackend, ...] = ("triton", "torch")
_CPU_FUSED_ORDER: tuple[_FusedBackend, ...] = ("triton", "c", "torch")
_ATTENTION_ORDER: tuple[_AttentionBackend, ...] = ("flashinfer", "triton", "torch")

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Name = TypeVar("_Name", bound=str)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Kernels:
    """Names the backend for fused operations, and the backend for attention."""

    fused: _FusedBackend = "c"
    attention: _AttentionBackend = "torch"
    compare: Compare | None = None
    """If set, each operation is also run in plain torch, and this compares the two."""

    @classmethod
    def best(
        cls, device: torch.device, fused: KernelsName = "auto", attention: AttentionName = "auto"
    ) -> "Kernels":
        """Returns the backends asked for, or the next best that can run on the device."""
        available = _available_backends(device, wants_triton="triton" in (fused, attention))
        fused_order = _GPU_FUSED_ORDER if device.type == "cuda" else _CPU_FUSED_ORDER
        best = cls(
            _pick(fused, fused_order, available, device),
            _pick(attention, _ATTENTION_ORDER, available, device),
        )
        if device.type == "cpu" and best.fused == "c" and library.warning:
            warn_once(library.warning)
        return best


def _available_backends(device: torch.device, wants_triton: bool) -> set[str]:
    # "c" is always possible, since each of its operations falls back to torch by itself.
    available = {"c", "torch"}
    if device.type != "cuda":
        if wants_triton and os.environ.get("TRITON_INTERPRET") == "1":
            available.add("triton")
    elif importlib.util.find_spec("triton"):
        available.add("triton")
        # FlashInfer needs Triton, which takes the cases that FlashInfer cannot.
        if importlib.util.find_spec("flashinfer"):
            available.add("flashinfer")
    return available


def _pick(
    wanted: str, order: Sequence[_Name], available: Collection[str], device: torch.device
) -> _Name:
    """Returns the first available backend in `order`, starting from the one that is wanted."""
    start = order.index(wanted) if wanted in order else 0
    chosen = next(name for name in order[start:] if name in available)
    if wanted not in (chosen, "auto"):
        warn_once(f"{wanted} cannot run on {device} here, so its work goes to {chosen}.")
    return chosen


PLAIN = Kernels("torch", "torch")
active = Kernels()
"""The current step's kernels.

This is a global because layers are plain functions of tensors, with nothing to pass it through.
"""


@contextlib.contextmanager
def using(kernels: Kernels) -> Iterator[None]:
    global active
    previous = active
    active = kernels
    try:
        yield
    finally:
        active = previous


@functools.cache
def warn_once(message: str) -> None:
    log.warning(message)


@functools.cache
def triton_kernels() -> ModuleType:
    """Imports the Triton kernels on first use, since Triton is slow to load and may be missing."""
    from . import gpu

    return gpu


def fusable(function: _Function) -> _Function:
    """Marks an operation for which the Triton kernel of the same name, if any, may stand in."""
    name = function.__name__

    @functools.wraps(function)
    def run(*arguments: Any) -> Any:
        if active.compare and active.fused != "torch":
            return run_compared(name, lambda: run(*arguments), lambda: function(*arguments))
        if active.fused == "triton":
            kernel = getattr(triton_kernels(), name, function)
            result = kernel(*arguments)
            # A kernel returns NotImplemented for sizes that it leaves to torch.
            if result is not NotImplemented:
                return result
        return function(*arguments)

    return cast(_Function, run)


def run_compared(name: str, fast: Callable[[], Any], plain: Callable[[], Any]) -> Any:
    """Hands both forms of an operation to `active.compare`, each under its own kernels."""
    assert active.compare
    without_compare = Kernels(active.fused, active.attention)
    return active.compare(name, using(without_compare)(fast), using(PLAIN)(plain))
