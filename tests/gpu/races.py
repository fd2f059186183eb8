"""Finds, with vector clocks, work on two streams that nothing orders."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Race(BaseException):
    """No Exception, so that nothing handles it as a request's fault."""


class Timeline:
    """A stream, or the host.

    Its clock says how far along each other stream it is known to come after.
    """

    def __init__(self):
        self.clock = {}

    def learn(self, clock):
        for stream, time in clock.items():
            self.clock[stream] = max(self.clock.get(stream, 0), time)


class Memory:
    def __init__(self, owner=None):
        self.holders = owner and {owner}
        """The streams that the allocator waits for before it reuses this.

        None if it is never freed.
        """
        self._written = {}
        self._read = {}

    def touch(self, stream, writes, what):
        for other, time in [*self._written.items(), *(self._read.items() if writes else ())]:
            if stream.clock.get(other, 0) < time:
                raise Race(f"{what} is not ordered after another stream's use of its memory")
        if self.holders and stream not in self.holders:
            raise Race(f"{what} uses another stream's tensor without record_stream")
        stream.clock[stream] = stream.clock.get(stream, 0) + 1
        (self._written if writes else self._read)[stream] = stream.clock[stream]


def tensors_among(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class RaceDetector(TorchDispatchMode):
    """What was made before it started is taken to be complete, and never to be freed."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu
        self.by_address = weakref.WeakValueDictionary()

    def memory_of(self, tensor, owner=None):
        storage = tensor.untyped_storage()
        if not hasattr(storage, "memory"):
            storage.memory = self.by_address[storage.data_ptr()] = Memory(owner)
        return storage.memory

    def touch(self, memory, stream, writes, what):
        if memory is not None:  # which marks pinned memory, the host's
            stream.learn(self._gpu.host.clock)
            memory.touch(stream, writes, what)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        stream = self._gpu.current
        if func.is_view or func.overloadpacket in (torch.ops.aten.empty, torch.ops.aten.empty_like):
            return result  # an empty tensor belongs to the stream that first writes it
        returned = {id(tensor) for tensor in tensors_among(result)}
        for tensor in tensors_among((args, kwargs, result)):
            writes = id(tensor) in returned
            new = writes and (
                not func._schema.is_mutable or func.overloadpacket is torch.ops.aten.copy_
            )
            self.touch(self.memory_of(tensor, stream if new else None), stream, writes, func)
        return result
