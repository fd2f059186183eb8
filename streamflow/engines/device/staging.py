"""Gathers a step's inputs from the host, from the device, and from steps that have not finished."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .later import Later
from .streams import DeviceStream

Piece = Tensor | Sequence[Any]
"""Some rows of an input. A list of ids may have `Later`s among them."""
_Run = Tensor | list[Any]


class Staging:
    """Collects one step's inputs while the step is planned, and uploads them together.

    Adding an input returns a function, through which the step reads that input while it runs.
    """

    def __init__(self, stream: DeviceStream) -> None:
        self.tensors: list[Tensor] = []
        """Set by `upload`. Whoever captures the step puts its own buffers here."""
        self.device = stream.device
        self._stream = stream
        self._host_tensors: list[Tensor] = []
        # The pieces of each input: tensors on the device, or indices into `_host_tensors`.
        self._inputs: list[list[Tensor | int]] = []
        # Ids that only the device has yet. Each entry is the input to write them to, the tensor
        # that holds them, and the place in `_host_tensors` of their target and source indices.
        self._patches: list[tuple[int, Tensor, int]] = []

    def __len__(self) -> int:
        return len(self._inputs)

    def reader(self, number: int) -> Callable[[], Tensor]:
        tensors = self.tensors  # not `self`, whose pieces may be large
        return lambda: tensors[number]

    def add(self, host: Tensor) -> Callable[[], Tensor]:
        return self._add_input([self._queue_upload(host)])

    def add_joined(self, pieces: Sequence[Piece]) -> Callable[[], Tensor]:
        """Adds one input that is the pieces joined along their first axis."""
        only = pieces[0] if len(pieces) == 1 else None
        if isinstance(only, Tensor) and only.device.type == self.device.type:
            return self._add_input([only])
        runs, pending = _merge_lists(pieces)
        tensors = [torch.tensor(run) if isinstance(run, list) else run for run in runs]
        on_device = [
            run is tensor and tensor.device.type == self._stream.device.type
            for run, tensor in zip(runs, tensors, strict=True)
        ]
        if not any(on_device):
            joined = torch.cat(tensors) if len(tensors) > 1 else tensors[0]
            return self.add_ids(joined, pending)

        self._add_patches(pending)
        parts: list[Tensor | int] = [
            tensor if is_on_device else self._queue_upload(tensor)
            for tensor, is_on_device in zip(tensors, on_device, strict=True)
        ]
        return self._add_input(parts)

    def add_ids(
        self, host: Tensor, pending: dict[int, Later[int]], leading: Sequence[Tensor] = ()
    ) -> Callable[[], Tensor]:
        """Adds `host`, with each id of `pending` written at its flat index.

        The rows of `leading`, which are on the device, go before it.
        """
        known = {
            index: later.value
            for index, later in pending.items()
            if not later._location_on(self._stream)
        }
        if known:
            host.view(-1).numpy()[list(known)] = list(known.values())
        offset = sum(map(Tensor.numel, leading))
        self._add_patches(
            {offset + index: later for index, later in pending.items() if index not in known}
        )
        return self._add_input([*leading, self._queue_upload(host)])

    def upload(self) -> list[Tensor]:
        uploaded = self._stream.upload(self._host_tensors)
        for pieces in self._inputs:
            if len(pieces) == 1 and isinstance(pieces[0], int):
                self.tensors.append(uploaded[pieces[0]])
            else:
                parts = [uploaded[piece] if isinstance(piece, int) else piece for piece in pieces]
                # Even a single device tensor is copied, since a step may write to its inputs.
                self.tensors.append(torch.cat(parts))
        for number, source, indices in self._patches:
            targets, offsets = uploaded[indices]
            self.tensors[number].view(-1).index_copy_(0, targets, source.index_select(0, offsets))
        return self.tensors

    def _add_patches(self, pending: dict[int, Later[int]]) -> None:
        """Has `upload` copy these ids, on the device, into the input that is added next."""
        by_source: dict[Tensor, list[tuple[int, int]]] = {}
        for index, later in pending.items():
            location = later._location_on(self._stream)
            if location is None:
                (uploaded,) = self._stream.upload([torch.tensor([later.value])])
                location = (uploaded, 0)
            source, offset = location
            by_source.setdefault(source, []).append((index, offset))

        for source, pairs in by_source.items():
            indices = self._queue_upload(torch.tensor(pairs).T.contiguous())
            self._patches.append((len(self._inputs), source, indices))

    def _queue_upload(self, tensor: Tensor) -> int:
        self._host_tensors.append(tensor)
        return len(self._host_tensors) - 1

    def _add_input(self, pieces: list[Tensor | int]) -> Callable[[], Tensor]:
        self._inputs.append(pieces)
        return self.reader(len(self._inputs) - 1)


class ReceivedStaging(Staging):
    """A step's inputs as rank 0 staged them, on another rank.

    The first `added` are taken as already added. Adding one more only returns its reader.
    """

    def __init__(self, stream: DeviceStream, tensors: Sequence[Tensor], added: int) -> None:
        super().__init__(stream)
        self.tensors += tensors
        self._inputs = [[] for _ in range(added)]

    def upload(self) -> list[Tensor]:
        return self.tensors


def _merge_lists(pieces: Sequence[Any]) -> tuple[list[_Run], dict[int, Later[int]]]:
    """Joins neighbouring lists, with 0 in place of each `Later`. Also returns those, by row."""
    if all(type(piece) is list for piece in pieces):
        pieces = [list(itertools.chain.from_iterable(pieces))]

    runs: list[Any] = []
    pending: dict[int, Later[int]] = {}
    rows = 0
    for piece in pieces:
        if isinstance(piece, Tensor):
            runs.append(piece)
        else:
            if not (runs and isinstance(runs[-1], list)):
                runs.append([])
            pending |= {row: item for row, item in enumerate(piece, rows) if type(item) is Later}
            if pending:
                runs[-1] += [0 if type(item) is Later else item for item in piece]
            else:
                runs[-1] += piece
        rows += len(piece)
    return runs, pending
