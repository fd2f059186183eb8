"""A tensor-parallel group. Rank 0 decides everything, and the others repeat its device work."""

import contextlib
import datetime
import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, Store

from ...kernels import collectives
from ...kernels.collectives import Shard
from .streams import DeviceStream

_ALIGNMENT = 16
_AGREEMENT_TIME = datetime.timedelta(seconds=10)

log = logging.getLogger(__name__)


TensorSpec = tuple[str, list[int]]
"""A dtype's name, and a shape."""
SendCall = Callable[[int, tuple[Any, ...], list[TensorSpec]], None]


class TPGroup:
    """Owns one partition's process group, and keeps its ranks' collectives in step.

    With one rank, it does nothing.
    """

    def __init__(
        self,
        stream: DeviceStream,
        shard: Shard = Shard(),  # noqa: B008
        process_group: ProcessGroup | None = None,
        store: Store | None = None,
        send: SendCall = lambda method, arguments, tensors: None,
    ) -> None:
        """`send` delivers a call to `repeat_call` on each of the other ranks."""
        self.stream = stream
        self.shard = shard
        self._group = process_group
        self._store = store
        self._send = send
        self._methods: list[Callable[..., object]] = []
        self._faults = 0
        self._shared_fault: Exception | None = None

    def register(self, *methods: Callable[..., object]) -> None:
        """Every rank builds the same objects in the same order, so an index names a method."""
        if self._group:
            self._methods += methods

    def call_on_other_ranks(
        self, method: Callable[..., object], *arguments: Any, tensors: Sequence[Tensor] = ()
    ) -> None:
        """On rank 0, has the others call a registered method with `arguments`, then `tensors`."""
        if not self._group or self.shard.rank:
            return
        # Packed before the call is sent, since this may run out of memory.
        packed = self._pack(tensors)
        specs = [(str(each.dtype).removeprefix("torch."), list(each.shape)) for each in tensors]
        self._send(self._methods.index(method), arguments, specs)
        if tensors:
            with self.lockstep():
                collectives.broadcast(packed)

    def repeat_call(
        self, method: int, arguments: Sequence[Any], tensors: Sequence[TensorSpec]
    ) -> None:
        try:
            with self.stream.visit():
                self._methods[method](*arguments, *self._receive(tensors))
        except Exception as error:
            # Rank 0 has met a shared fault too, and deals with it.
            if error is not self._shared_fault:
                raise
        self._shared_fault = None

    def lockstep(self) -> contextlib.AbstractContextManager[None]:
        """For a block that every rank runs, and in which layers may use collectives."""
        return self._lockstep() if self._group else contextlib.nullcontext()

    @contextlib.contextmanager
    def _lockstep(self) -> Iterator[None]:
        previous_group = collectives.group
        collectives.group = self._group
        count_at_start = collectives.count
        try:
            yield
        except Exception as error:
            if not self._all_failed_after(collectives.count - count_at_start):
                # Going on would pair one rank's collective with another of its peer's, and give
                # wrong numbers.
                log.error("The ranks are out of step, so this one ends.", exc_info=error)
                os._exit(1)
            self._shared_fault = error if self.shard.rank else None
            raise
        finally:
            collectives.group = previous_group

    def _all_failed_after(self, collectives_begun: int) -> bool:
        """Whether every rank has failed too, after beginning the same number of collectives."""
        assert self._store is not None
        self._faults += 1
        keys = [f"fault {self._faults} of rank {rank}" for rank in range(self.shard.size)]
        self._store.set(keys[self.shard.rank], str(collectives_begun))
        try:
            self._store.wait(keys, _AGREEMENT_TIME)
        except RuntimeError:
            return False
        return len(set(map(self._store.get, keys))) == 1

    def _pack(self, tensors: Sequence[Tensor]) -> Tensor:
        empty = torch.zeros(0, dtype=torch.uint8, device=self.stream.device)
        pieces = [empty]
        for tensor in tensors:
            pieces.append(tensor.to(self.stream.device).contiguous().view(-1).view(torch.uint8))
            pieces.append(empty.new_zeros(-tensor.nbytes % _ALIGNMENT))
        return torch.cat(pieces)

    def _receive(self, specs: Sequence[TensorSpec]) -> list[Tensor]:
        if not specs:
            return []
        sizes = [math.prod(shape) * getattr(torch, dtype).itemsize for dtype, shape in specs]
        padded = [size + -size % _ALIGNMENT for size in sizes]
        packed = torch.empty(sum(padded), dtype=torch.uint8, device=self.stream.device)
        with self.lockstep():
            pieces = collectives.broadcast(packed).split(padded)
        return [
            piece[:size].view(getattr(torch, dtype)).view(shape)
            for piece, size, (dtype, shape) in zip(pieces, sizes, specs, strict=True)
        ]
