"""Tensor parallelism as layers see it: this rank's share of a weight, and the collectives."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import TopologyError

Part = Callable[[Tensor], Tensor]
"""Picks what to keep of a stored tensor."""


class Shard(NamedTuple):
    """This process's rank in a tensor-parallel group, and the group's size."""

    rank: int = 0
    size: int = 1

    def of(self, count: int, what: str, *, may_repeat: bool = False) -> range:
        """Returns this rank's equal share of `count` things, which an error calls `what`.

        If the things `may_repeat`, several ranks can hold the same one.
        """

        def fits(size: int) -> bool:
            return count % size == 0 or (may_repeat and size % count == 0)

        if not fits(self.size):
            sizes = ", ".join(str(size) for size in range(1, 17) if fits(size))
            raise TopologyError(
                f"{self.size} ranks cannot share {count} {what}. These numbers can: {sizes}."
            )
        first = self.rank * count // self.size
        return range(first, first + max(count // self.size, 1))

    def padded_share(self, count: int) -> range:
        """Returns an equal share of any count. The last ranks' shares may run past its end."""
        per_rank = -(-count // self.size)
        return range(self.rank * per_rank, (self.rank + 1) * per_rank)


def share_slicer(share: range, count: int, axis: int = 0) -> Part:
    """Returns a function that keeps `share` of the `count` equal runs, such as heads, on `axis`."""

    def pick(tensor: Tensor) -> Tensor:
        run_length = tensor.shape[axis] // count
        earlier_axes = (slice(None),) * axis
        kept = slice(share.start * run_length, share.stop * run_length)
        return tensor[(*earlier_axes, kept)]

    return pick


group: dist.ProcessGroup | None = None
"""The current step's process group.

Layers cannot hold it, since partitions with different groups may share them.
"""
count = 0
"""How many collectives this process has begun."""


def all_reduce(partial: Tensor) -> Tensor:
    """Sums over the ranks, in place."""
    if partial.is_cpu and dist.get_world_size(_group()) > 2:
        # A ring adds the terms in an order that depends on an element's place, and so on the batch.
        first, *others = all_gather(partial[None], 0).float()
        return partial.copy_(sum(others, first))
    _collective(dist.all_reduce, partial)
    return partial


def all_gather(share: Tensor, axis: int = -1) -> Tensor:
    """Joins the ranks' shares, which have one shape, along `axis`."""
    world_size = dist.get_world_size(_group())
    shares = list(share.new_empty(world_size, *share.shape).unbind())
    _collective(dist.all_gather, shares, share.contiguous())
    return torch.cat(shares, axis)


def broadcast(tensor: Tensor) -> Tensor:
    """Gives every rank the values of rank 0, in place."""
    _collective(dist.broadcast, tensor, 0)
    return tensor


def _group() -> dist.ProcessGroup:
    if group is None:
        raise RuntimeError(
            "A sharded layer works only inside an engine's step. Build it from `weights.whole()`."
        )
    return group


def _collective(operation: Callable[..., object], *arguments: object) -> None:
    global count
    count += 1
    operation(*arguments, group=_group())
