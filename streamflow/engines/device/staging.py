"""Gathers a step's inputs from the host, from the device, and from steps that have not finished."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .later import Later
from .streams import DeviceStream


class Staging:
    """Each input is added while the step is planned, and is read, through what `add` returns, while
    it runs.
    """

    def __init__(self, stream: DeviceStream) -> None:
        self.tensors: list[Tensor] = []
        """Set by `upload`. Whoever captures the step puts its own buffers here."""
        self._stream = stream
        self._host: list[Tensor] = []
        # pieces, each on the device or an index into `_host`.
        self._inputs: list[list[Tensor | int]] = []
        self._patches: list[tuple[int, Tensor, int]] = []

    def __len__(self) -> int:
        return len(self._inputs)

    def reader(self, number: int) -> Callable[[], Tensor]:
        tensors = self.tensors  # not `self`, whose pieces may be large
        return lambda: tensors[number]

    def add(self, host: Tensor) -> Callable[[], Tensor]:
        return self._input([self._from_host(host)])

    def add_joined(self, pieces: Sequence[Any]) -> Callable[[], Tensor]:
        """Lists and tensors, joined along their first axis.

        A list of ids may have `Later`s among them.
        """
        runs: list[Any] = []
        pending: dict[int, Later[int]] = {}
        rows = 0
        if all(type(piece) is list for piece in pieces):
            pieces = [list(itertools.chain.from_iterable(pieces))]
        for piece in pieces:
            if isinstance(piece, Tensor):
                runs.append(piece)
            else:
                if not (runs and isinstance(runs[-1], list)):
                    runs.append([])
                pending |= {
                    rows + index: item for index, item in enumerate(piece) if type(item) is Later
                }
                runs[-1] += (
                    [0 if type(item) is Later else item for item in piece] if pending else piece
                )
            rows += len(piece)
        tensors = [torch.tensor(run) if isinstance(run, list) else run for run in runs]
        on_device = [
            run is tensor and tensor.device.type == self._stream.device.type
            for run, tensor in zip(runs, tensors, strict=True)
        ]
        if not any(on_device):
            return self.add_ids(torch.cat(tensors) if len(tensors) > 1 else tensors[0], pending)
        self._patch(pending)
        return self._input(
            [
                t if there else self._from_host(t)
                for t, there in zip(tensors, on_device, strict=True)
            ]
        )

    def add_ids(self, host: Tensor, pending: dict[int, Later[int]]) -> Callable[[], Tensor]:
        """`host`, with the ids in `pending` at those of its flat indices."""
        known = {
            index: later.value
            for index, later in pending.items()
            if not later._place_on(self._stream)
        }
        if known:
            host.view(-1).numpy()[list(known)] = list(known.values())
        self._patch({index: later for index, later in pending.items() if index not in known})
        return self.add(host)

    def upload(self) -> list[Tensor]:
        uploaded = self._stream.upload(self._host)
        for pieces in self._inputs:
            parts = [uploaded[piece] if isinstance(piece, int) else piece for piece in pieces]
            # A copy even of one piece, since a step may write to its inputs.
            self.tensors.append(
                parts[0] if isinstance(pieces[0], int) and len(parts) == 1 else torch.cat(parts)
            )
        for number, source, indices in self._patches:
            targets, offsets = uploaded[indices]
            self.tensors[number].view(-1).index_copy_(0, targets, source.index_select(0, offsets))
        return self.tensors

    def _patch(self, pending: dict[int, Later[int]]) -> None:
        by_step: dict[Tensor, list[tuple[int, int]]] = {}
        for index, later in pending.items():
            source, offset = later._place_on(self._stream) or (
                self._stream.upload([torch.tensor([later.value])])[0],
                0,
            )
            by_step.setdefault(source, []).append((index, offset))
        for source, pairs in by_step.items():
            self._patches.append(
                (len(self._inputs), source, self._from_host(torch.tensor(pairs).T.contiguous()))
            )

    def _from_host(self, tensor: Tensor) -> int:
        self._host.append(tensor)
        return len(self._host) - 1

    def _input(self, pieces: list[Tensor | int]) -> Callable[[], Tensor]:
        self._inputs.append(pieces)
        return self.reader(len(self) - 1)


class Received(Staging):
    """A step's inputs as rank 0 staged them.

    The first `added` count as added, and adding another only finds it.
    """

    def __init__(self, stream: DeviceStream, tensors: Sequence[Tensor], added: int) -> None:
        super().__init__(stream)
        self.tensors += tensors
        self._inputs = [[] for _ in range(added)]

    def upload(self) -> list[Tensor]:
        return self.tensors
