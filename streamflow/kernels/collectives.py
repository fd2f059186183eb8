"""Tensor parallelism as layers see it: which share of a weight is this rank's, and how the ranks
join results.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import TopologyError

Part = Callable[[Tensor], Tensor]
"""Picks what to keep of a stored tensor."""


class Shard(NamedTuple):
    rank: int = 0
    size: int = 1

    def of(self, count: int, what: str, *, may_repeat: bool = False) -> range:
        """This rank's equal share of `count` things.

        If they `may_repeat`, several ranks can hold the same one.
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

    def most_of(self, count: int) -> range:
        """The same for any count. The last ranks' shares may run past its end."""
        each = -(-count // self.size)
        return range(self.rank * each, (self.rank + 1) * each)


def units(share: range, count: int, axis: int = 0) -> Part:
    """For a tensor whose `axis` is made of `count` equal runs, such as heads: the runs in
    `share`.
    """

    def pick(tensor: Tensor) -> Tensor:
        each = tensor.shape[axis] // count
        return tensor[(slice(None),) * axis + (slice(share.start * each, share.stop * each),)]

    return pick


group: Any = None
"""Set for the length of a step, like the kernels: layers may be shared by partitions, each with its
own group.
"""
count = 0
"""How many collectives this process has begun."""


def all_reduce(partial: Tensor) -> Tensor:
    """The sum over the ranks, in place."""
    if partial.is_cpu and dist.get_world_size(_group()) > 2:
        # A ring adds the terms in an order that depends on an element's place, and so on the batch.
        first, *others = all_gather(partial[None], 0).float()
        return partial.copy_(sum(others, first))
    _collective(dist.all_reduce, partial)
    return partial


def all_gather(share: Tensor, axis: int = -1) -> Tensor:
    """The ranks' shares, of one shape, joined along `axis`."""
    shares = list(share.new_empty(dist.get_world_size(_group()), *share.shape).unbind())
    _collective(dist.all_gather, shares, share.contiguous())
    return torch.cat(shares, axis)


def broadcast(tensor: Tensor) -> Tensor:
    """Rank 0's, in place."""
    _collective(dist.broadcast, tensor, 0)
    return tensor


def _group() -> Any:
    if group is None:
        raise RuntimeError(
            "A sharded layer works only inside an engine's step. Build it from `weights.whole()`."
        )
    return group


def _collective(operation: Callable[..., Any], *arguments: Any) -> None:
    global count
    count += 1
    operation(*arguments, group=_group())
