"""A source from which layers take their tensors, one at a time."""

import copy
import fnmatch
import json
import math
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import CheckpointError


class Weights:
    """Reads a folder's safetensors. A missing, misshapen or unused tensor is an error that names it.

    With no folder it makes up random tensors. On the meta device, that gives a model's size from its config alone.
    """

    def __init__(self, folder: Path | None, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device
        self.taken: dict[str, tuple[int, ...]] = {}
        """The shape of each tensor that has been asked for, by its full name."""
        self._folder = folder
        self._prefix = ""
        self._file_of = _open_all(folder) if folder else {}

    def under(self, prefix: str) -> "Weights":
        """The same source, with names relative to `prefix`."""
        view = copy.copy(self)
        view._prefix = f"{self._prefix}{prefix}."
        return view

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._file_of

    def take(self, name: str, *shape: int) -> Tensor:
        """The tensor, on the device and in the dtype."""
        return self.stack([name], *shape)[0]

    def stack(self, names: Sequence[str], *shape: int) -> Tensor:
        """Tensors of one shape along a new first axis. Each goes straight from its file to its place."""
        stacked = torch.empty(len(names), *shape, dtype=self.dtype, device=self.device)
        for index, name in enumerate(self._prefix + name for name in names):
            self.taken[name] = shape
            if self._folder:
                stacked[index] = self._read(name, shape)
            elif not stacked.is_meta:
                _randomise(stacked[index], name)
        return stacked

    @property
    def bytes_taken(self) -> int:
        return sum(map(math.prod, self.taken.values())) * self.dtype.itemsize

    def finish(self, ignore: Iterable[str] = ()) -> None:
        """Check that every stored tensor was taken, but for those that match a glob in `ignore`."""
        unused = set(self._file_of) - set(self.taken)
        for pattern in ignore:
            unused -= set(fnmatch.filter(unused, pattern))
        self._file_of.clear()
        if unused:
            names = ", ".join(sorted(unused)[:5]) + (f" and {len(unused) - 5} more" if len(unused) > 5 else "")
            raise CheckpointError(f"{self._folder} has tensors that the model does not use: {names}.")

    def _read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._file_of:
            raise CheckpointError(f"{self._folder} lacks the tensor {name}.")
        stored: Tensor = self._file_of[name].get_tensor(name)
        if stored.shape != shape:
            raise CheckpointError(
                f"{self._folder}: {name} has shape {list(stored.shape)}; its config implies {list(shape)}."
            )
        if not stored.is_floating_point() or stored.dtype.itemsize < 2:
            raise CheckpointError(f"{self._folder}: {name} is {stored.dtype}. Quantised checkpoints are not supported.")
        return stored


def _randomise(tensor: Tensor, name: str) -> None:
    """Scaled so that activations stay finite, and seeded by the name so that every worker draws the same."""
    generator = torch.Generator(tensor.device).manual_seed(zlib.crc32(name.encode()))
    if tensor.ndim > 1:
        tensor.normal_(0, tensor[0].numel() ** -0.5, generator=generator)
    else:
        tensor.normal_(float(name.endswith("weight")), 0.1, generator=generator)
    tensor.copy_(tensor.bfloat16())  # as published weights are, which decides the kernels that they get


def _open_all(folder: Path) -> dict[str, Any]:
    index = folder / "model.safetensors.index.json"
    try:
        names = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {"model.safetensors"}
    except (OSError, ValueError, KeyError) as error:
        raise CheckpointError(f"Cannot read {index}: {error!r}") from error
    file_of: dict[str, Any] = {}
    for name in sorted(names):
        try:
            file = safe_open(folder / name, "pt")
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"Cannot read the weights in {folder / name}: {error}") from error
        file_of |= dict.fromkeys(file.keys(), file)
    return file_of
