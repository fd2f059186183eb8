"""Which implementation of each operation a step uses."""

import contextlib
import functools
import importlib
import importlib.util
import itertools
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, cast

import torch

from . import library

KernelsName = Literal["auto", "triton", "torch"]
AttentionName = Literal["auto", "flashinfer", "triton", "torch"]
Compare = Callable[[str, Callable[[], Any], Callable[[], Any]], Any]
"""Given an operation's name and two ways to compute it, fast and plain, it returns the plain
result.
"""

_Function = TypeVar("_Function", bound=Callable[..., Any])

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Kernels:
    fused: Literal["c", "triton", "torch"] = "c"
    attention: Literal["flashinfer", "triton", "torch"] = "torch"
    compare: Compare | None = None

    @classmethod
    def best(
        cls, device: torch.device, fused: KernelsName = "auto", attention: AttentionName = "auto"
    ) -> "Kernels":
        """Those asked for, or the next best that can run on the device."""
        gpu = device.type == "cuda"
        possible = (
            list(itertools.takewhile(importlib.util.find_spec, ("triton", "flashinfer")))
            if gpu
            else []
        )
        if not gpu and os.environ.get("TRITON_INTERPRET") == "1" and "triton" in (fused, attention):
            possible.append("triton")

        def pick(wanted: str, *order: str) -> Any:
            candidates = order[order.index(wanted) :] if wanted in order else order
            chosen = next(name for name in candidates if name in (*possible, "c", "torch"))
            if wanted not in (chosen, "auto"):
                say_once(f"{wanted} cannot run on {device} here, so its work goes to {chosen}.")
            return chosen

        fallback = ("torch",) if gpu else ("c", "torch")
        best = cls(
            pick(fused, "triton", *fallback), pick(attention, "flashinfer", "triton", "torch")
        )
        if device.type == "cpu" and best.fused == "c" and library.warning:
            say_once(library.warning)
        return best


PLAIN = Kernels("torch", "torch")
active = Kernels()
"""Set for the length of a step.

Layers are plain functions of tensors, so there is nothing to pass it through.
"""


@contextlib.contextmanager
def using(kernels: Kernels) -> Iterator[None]:
    global active
    before = active
    active = kernels
    try:
        yield
    finally:
        active = before


@functools.cache
def say_once(sentence: str) -> None:
    log.warning(sentence)


@functools.cache
def triton_kernels() -> Any:
    return importlib.import_module(".gpu", __package__)


def fusable(function: _Function) -> _Function:
    """Marks an operation for which the Triton kernel of the same name, if any, may stand in."""

    @functools.wraps(function)
    def run(*arguments: Any) -> Any:
        if active.compare and active.fused != "torch":
            return compared(
                function.__name__, lambda: run(*arguments), lambda: function(*arguments)
            )
        if active.fused == "triton":
            result = getattr(triton_kernels(), function.__name__, function)(*arguments)
            # Which a kernel returns for sizes that it leaves to torch.
            if result is not NotImplemented:
                return result
        return function(*arguments)

    return cast(_Function, run)


def compared(name: str, fast: Callable[[], Any], plain: Callable[[], Any]) -> Any:
    assert active.compare
    return active.compare(
        name, using(Kernels(active.fused, active.attention))(fast), using(PLAIN)(plain)
    )
