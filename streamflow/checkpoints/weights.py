"""A source from which layers take their tensors, one at a time."""

import copy
import fnmatch
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import CheckpointError


class Weights:
    """Reads a folder's safetensors. A missing, misshapen or unused tensor is an error that names it.

    With no folder it hands out tensors on the meta device, to learn a model's size from its config alone.
    """

    def __init__(self, folder: Path | None, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device if folder else torch.device("meta")
        self._folder = folder
        self._prefix = ""
        self._file_of = _open_all(folder) if folder else {}
        self._taken: dict[str, int] = {}

    def under(self, prefix: str) -> "Weights":
        """The same source, with names relative to `prefix`."""
        view = copy.copy(self)
        view._prefix = f"{self._prefix}{prefix}."
        return view

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._file_of

    def take(self, name: str, *shape: int) -> Tensor:
        """The tensor, on the device and in the dtype."""
        name = self._prefix + name
        if self._folder is None:
            stored = torch.empty(shape, dtype=self.dtype, device="meta")
        elif name in self._file_of:
            stored = self._file_of[name].get_tensor(name)
        else:
            raise CheckpointError(f"{self._folder} lacks the tensor {name}.")
        if stored.shape != shape:
            raise CheckpointError(
                f"{self._folder}: {name} has shape {list(stored.shape)}; its config implies {list(shape)}."
            )
        if not stored.is_floating_point() or stored.dtype.itemsize < 2:
            raise CheckpointError(f"{self._folder}: {name} is {stored.dtype}. Quantised checkpoints are not supported.")
        self._taken[name] = stored.numel()
        return stored.to(self.device, self.dtype, copy=True)  # a copy, so that the mapped file can be let go

    @property
    def bytes_taken(self) -> int:
        return sum(self._taken.values()) * self.dtype.itemsize

    def finish(self, ignore: Iterable[str] = ()) -> None:
        """Check that every stored tensor was taken, but for those that match a glob in `ignore`."""
        unused = set(self._file_of) - set(self._taken)
        for pattern in ignore:
            unused -= set(fnmatch.filter(unused, pattern))
        self._file_of.clear()
        if unused:
            names = ", ".join(sorted(unused)[:5]) + (f" and {len(unused) - 5} more" if len(unused) > 5 else "")
            raise CheckpointError(f"{self._folder} has tensors that the model does not use: {names}.")


def _open_all(folder: Path) -> dict[str, Any]:
    index = folder / "model.safetensors.index.json"
    names = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {"model.safetensors"}
    file_of: dict[str, Any] = {}
    for name in sorted(names):
        try:
            file = safe_open(folder / name, "pt")
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"Cannot read the weights in {folder / name}: {error}") from error
        file_of |= dict.fromkeys(file.keys(), file)
    return file_of
