"""Loads the C kernels, or says why it cannot."""

import importlib
import importlib.util
import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .cpu import Instructions, widest_vectors

log = logging.getLogger(__name__)

_NAME = "streamflow.kernels._native"
_INTERFACE = 2
"""As in `_native.c`. An editable install keeps its old build when the sources change."""
_REINSTALL = "Install streamflow again (in a checkout, `make -B setup`)."
_INSTALL_COMPILER = (
    "Install GCC 10 or later and Python's headers (on Debian: "
    "gcc and python3-dev), then install streamflow again "
    "with `pip install -v --no-cache-dir`, which shows the compiler's errors (in a checkout, "
    "`make -B setup`)."
)


def load() -> tuple[Any, str | None]:
    """The kernels, or None and a warning that gives the cause and the remedy."""
    # Only under this name is torch's OpenMP runtime ours too. A second thread pool would fight the
    # first.
    if not (Path(torch.__file__).parent / "lib/libgomp.so.1").exists():
        return _missing(
            "this torch does not bring GNU OpenMP", "Use Linux, and torch's own wheel from pip."
        )
    if importlib.util.find_spec(_NAME) is None:
        return _missing("they were not built when streamflow was installed", _INSTALL_COMPILER)
    try:
        module = importlib.import_module(_NAME)
    except ImportError as error:
        return _missing(f"they cannot be loaded ({error})", _REINSTALL)
    if getattr(module, "INTERFACE", None) != _INTERFACE:
        return _missing("they were built from another version of the sources", _REINSTALL)
    choose_instructions(module)
    return module, None


def choose_instructions(module: Any) -> Instructions:
    """The best that the processor has, but no wider than torch's, so that ATEN_CPU_CAPABILITY
    lowers both.
    """
    limit = {"AVX512": Instructions.AMX, "AVX2": Instructions.AVX2}.get(
        widest_vectors(), Instructions.PLAIN
    )
    if module.use_instructions(limit) == Instructions.AMX and not _amx_is_right(module):
        log.warning(
            "The AMX kernel failed its check, so products use AVX-512. "
            "Please report this, with the CPU's name."
        )
        limit = Instructions.BF16
    return Instructions(module.use_instructions(limit))


def _amx_is_right(module: Any) -> bool:
    """Sums of small integers are exact in any order, so it must equal the vector kernel.

    No size fills its tiles.
    """
    rows = 41
    depth = 86
    outputs = 50
    sixteen_bits = 2
    generator = torch.Generator().manual_seed(0)
    x, panels = torch.randint(
        -4, 5, (2, 64, depth), generator=generator, dtype=torch.bfloat16, device="cpu"
    )

    def product(instructions: Instructions) -> Tensor:
        module.use_instructions(instructions)
        out = x.new_zeros(rows, outputs)
        matrix = panels.data_ptr(), 0, 0, depth, outputs, sixteen_bits, True
        module.product(out.data_ptr(), x.data_ptr(), rows, depth, *matrix)
        return out

    return torch.equal(product(Instructions.AMX), product(Instructions.BF16))


def _missing(cause: str, remedy: str) -> tuple[None, str]:
    effect = "On a CPU, steps are slower without them, and a seeded reply can depend on its batch."
    return None, f"The C kernels are not in use: {cause}. {effect} {remedy}"


kernels, warning = load()
