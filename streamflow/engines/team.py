"""The ranks of a tensor-parallel partition. Rank 0 decides everything, and the others repeat its work on the device."""

import contextlib
import datetime
import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels import collectives
from ..kernels.collectives import Shard
from .lanes import Lane

_ALIGNMENT = 16
_AGREEMENT_TIME = datetime.timedelta(seconds=10)

log = logging.getLogger(__name__)


class Team:
    """With one rank, it does nothing."""

    def __init__(
        self,
        lane: Lane,
        shard: Shard = Shard(),  # noqa: B008
        group: Any = None,
        store: Any = None,
        send: Callable[[list[Any]], None] = lambda order: None,
    ) -> None:
        """`group` and `store` are torch.distributed's. `send` takes an order to every other rank's `obey`."""
        self.lane, self.shard = lane, shard
        self._group, self._store, self._send = group, store, send
        self._members: list[Any] = []
        self._faults = 0
        self._shared_fault: Exception | None = None

    def enrol(self, member: Any) -> None:
        """Every rank builds the same objects in the same order, so a number names one."""
        if self._group:
            self._members.append(member)

    def order(self, method: Any, *plain: Any, tensors: Sequence[Tensor] = ()) -> None:
        """On rank 0, have the others call this method of a member with the same data and then the same tensors."""
        if not self._group or self.shard.rank:
            return
        pieces = [torch.zeros(0, dtype=torch.uint8, device=self.lane.device)]
        for tensor in tensors:
            pieces += [tensor.to(self.lane.device).contiguous().view(-1).view(torch.uint8)]
            pieces += [pieces[0].new_zeros(-tensor.nbytes % _ALIGNMENT)]
        packed = torch.cat(pieces)  # before the order goes, since this may run out of memory
        forms = [(str(tensor.dtype).removeprefix("torch."), list(tensor.shape)) for tensor in tensors]
        self._send([self._members.index(method.__self__), method.__name__, plain, forms])
        if tensors:
            with self.together():
                collectives.broadcast(packed)

    def obey(self, member: int, method: str, plain: Sequence[Any], forms: Sequence[tuple[str, list[int]]]) -> None:
        try:
            with self.lane.visit():
                getattr(self._members[member], method)(*plain, *self._receive(forms))
        except Exception as error:
            if error is not self._shared_fault:  # else rank 0 has met it too, and deals with it
                raise
        self._shared_fault = None

    def together(self) -> contextlib.AbstractContextManager[None]:
        """For a block that every rank runs, and in which layers may join their results."""
        return self._together() if self._group else contextlib.nullcontext()

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        before, collectives.group, begun = collectives.group, self._group, collectives.count
        try:
            yield
        except Exception as error:
            if not self._all_failed_after(collectives.count - begun):
                # Going on would pair one rank's collective with another of its peer's, and give wrong numbers.
                log.error("The ranks are out of step, so this one ends.", exc_info=error)
                os._exit(1)
            self._shared_fault = error if self.shard.rank else None
            raise
        finally:
            collectives.group = before

    def _all_failed_after(self, begun: int) -> bool:
        self._faults += 1
        keys = [f"fault {self._faults} of rank {rank}" for rank in range(self.shard.size)]
        self._store.set(keys[self.shard.rank], str(begun))
        try:
            self._store.wait(keys, _AGREEMENT_TIME)
        except RuntimeError:
            return False
        return len(set(map(self._store.get, keys))) == 1

    def _receive(self, forms: Sequence[tuple[str, list[int]]]) -> list[Tensor]:
        if not forms:
            return []
        sizes = [math.prod(shape) * getattr(torch, dtype).itemsize for dtype, shape in forms]
        padded = [size + -size % _ALIGNMENT for size in sizes]
        packed = torch.empty(sum(padded), dtype=torch.uint8, device=self.lane.device)
        with self.together():
            pieces = collectives.broadcast(packed).split(padded)
        return [
            piece[:size].view(getattr(torch, dtype)).view(shape)
            for piece, size, (dtype, shape) in zip(pieces, sizes, forms, strict=True)
        ]
