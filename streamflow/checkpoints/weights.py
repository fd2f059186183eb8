"""A source from which layers take their tensors, one at a time."""

import copy
import fnmatch
import json
import pickle
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import CheckpointError
from ..kernels.collectives import Part, Shard
from ..kernels.quantized import Quantization, at_least_eight_bits


def _whole_tensor(tensor: Tensor) -> Tensor:
    return tensor


class Weights:
    """Reads a folder's safetensors, or one file.

    A missing, misshapen or unused tensor is an error that names it.

    With no folder it makes up random tensors. On the meta device, that gives a model's size from
    its config alone.
    """

    def __init__(
        self, folder: Path | None, dtype: torch.dtype, device: torch.device, file: str | None = None
    ) -> None:
        """`file` is for a folder that is not in transformers' layout."""
        self.dtype = dtype
        self.device = device
        self.taken: dict[str, tuple[int, ...]] = {}
        """The shape of each tensor that has been asked for, by its full name."""
        self.shard = Shard()
        """Layers that can be sharded take only this rank's share of their tensors."""
        self._quantization: Quantization | None = None
        self._bytes: dict[str, int] = {}
        self._folder = folder
        self._full_name: Callable[[str], str] = str
        self._file_of = _open_all(folder, file) if folder else {}

    def under(self, prefix: str) -> "Weights":
        """The same source, with names relative to `prefix`."""
        return self.renamed(lambda name: f"{prefix}.{name}")

    def renamed(self, rename: Callable[[str], str]) -> "Weights":
        """The same source, for layers that ask for a tensor by another name than it has there."""
        view = copy.copy(self)
        view._full_name = lambda name: self._full_name(rename(name))
        return view

    def in_float32(self) -> "Weights":
        """The same source, for the few tensors that must not be rounded."""
        view = copy.copy(self)
        view.dtype = torch.float32
        view._quantization = None
        return view

    def _in_eight_bits(self) -> "Weights":
        """The same source, for attention and heads, which four bits would harm most."""
        view = copy.copy(self)
        view._quantization = at_least_eight_bits(self._quantization)
        return view

    def whole(self) -> "Weights":
        """The same source, unsharded: for small layers, and for those that ops call directly."""
        view = copy.copy(self)
        view.shard = Shard()
        return view

    def __contains__(self, name: str) -> bool:
        return self._full_name(name) in self._file_of

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        """For a size that no config gives. None if there is no such tensor, or no file."""
        name = self._full_name(name)
        if name not in self._file_of:
            return None
        return tuple(self._file_of[name].get_tensor(name).shape)

    def take(self, name: str, *shape: int, part: Part = _whole_tensor) -> Tensor:
        """The tensor, on the device and in the dtype. Only what `part` picks from it is read."""
        return self.stack([name], *shape, part=part)[0]

    def stack(self, names: Sequence[str], *shape: int, part: Part = _whole_tensor) -> Tensor:
        """Tensors of one shape along a new first axis.

        Each goes straight from its file to its place.
        """
        kept = part(torch.empty(shape, device="meta")).shape
        stacked = torch.empty(len(names), *kept, dtype=self.dtype, device=self.device)
        for index, name in enumerate(map(self._full_name, names)):
            self.taken[name] = shape
            self._bytes[name] = max(kept.numel() * self.dtype.itemsize, self._bytes.get(name, 0))
            if self._folder:
                stacked[index] = part(self._read(name, shape))
            elif not stacked.is_meta:
                stacked[index] = part(_randomised(stacked.new_empty(shape), name))
        return stacked

    def _matrices(self, names: Sequence[str], *shape: int, part: Part = _whole_tensor) -> Tensor:
        """As `stack`, for a layer that will apply `_quantization` to them."""
        stacked = self.stack(names, *shape, part=part)
        if self._quantization:
            bits = 5 if self._quantization == "int4" else 8  # int4's scales and offsets add one
            for name in names:
                self._bytes[self._full_name(name)] = stacked[0].numel() * bits // 8
        return stacked

    @property
    def bytes_taken(self) -> int:
        return sum(self._bytes.values())

    def finish(self, ignore: Iterable[str] | Callable[[str], bool] = ()) -> None:
        """Checks that every stored tensor was taken.

        `ignore` exempts names. It is a list of globs, or a function that tests a name.
        """
        unused = set(self._file_of) - set(self.taken)
        if callable(ignore):
            unused = {name for name in unused if not ignore(name)}
        else:
            unused -= {name for pattern in ignore for name in fnmatch.filter(unused, pattern)}
        self._file_of.clear()
        if unused:
            names = ", ".join(sorted(unused)[:5])
            if len(unused) > 5:
                names += f" and {len(unused) - 5} more"
            raise CheckpointError(
                f"{self._folder} has tensors that the model does not use: {names}."
            )

    def _read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._file_of:
            raise CheckpointError(f"{self._folder} lacks the tensor {name}.")
        stored: Tensor = self._file_of[name].get_tensor(name)
        if stored.shape != shape:
            raise CheckpointError(
                f"{self._folder}: {name} has shape {list(stored.shape)}; "
                f"its config implies {list(shape)}."
            )
        if not stored.is_floating_point() or stored.dtype.itemsize < 2:
            raise CheckpointError(
                f"{self._folder}: {name} is {stored.dtype}. "
                "Quantised checkpoints are not supported."
            )
        return stored


def _randomised(tensor: Tensor, name: str) -> Tensor:
    """Fills the tensor at a scale that keeps activations finite.

    The seed comes from the name, so that every worker draws the same values.
    """
    generator = torch.Generator(tensor.device).manual_seed(zlib.crc32(name.encode()))
    if tensor.ndim > 1:
        tensor.normal_(0, tensor[0].numel() ** -0.5, generator=generator)
    else:
        mean = 1.0 if name.endswith("weight") else 0.0  # a norm's scale, or else a bias
        tensor.normal_(mean, 0.1, generator=generator)
    return tensor.bfloat16()  # as published weights are, which decides the kernels that they get


class _PickledFile(dict[str, Tensor]):
    """State dicts, nested under dotted names, with the methods of a safetensors file."""

    get_tensor = dict.__getitem__


def _flattened(value: object, *path: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield ".".join(path), value
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _flattened(inner, *path, str(key))


def _open(path: Path) -> "safe_open | _PickledFile":
    try:
        if path.suffix == ".safetensors":
            return safe_open(path, "pt")
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return _PickledFile(_flattened(state))
    except (
        OSError,
        SafetensorError,
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        ValueError,
        TypeError,
    ) as error:
        raise CheckpointError(f"Cannot read the weights in {path}: {error}") from error


def _open_all(folder: Path, only: str | None) -> dict[str, Any]:
    """Opens the files of weights, and returns the file that has each tensor."""
    if folder.is_file():
        only = folder.name
        folder = folder.parent
    index = folder / "model.safetensors.index.json"
    names = {only or "model.safetensors"}
    try:
        if index.exists() and not only:
            weight_map = json.loads(index.read_bytes())["weight_map"]
            names = set(weight_map.values())
    except (OSError, ValueError, KeyError) as error:
        raise CheckpointError(f"Cannot read {index}: {error!r}") from error
    files = [_open(folder / name) for name in sorted(names)]
    return {name: file for file in files for name in file.keys()}  # noqa: SIM118
