"""The parts of torch.cuda that lanes use, on a CPU, so that the real capture and overlap code runs without a GPU.

Work is done at once, but events say so only after a random delay. A graph records each operator with the very tensors
that it was given, and replays on those. As on a GPU, a replay sees neither Python values nor tensors made since.
"""

import contextlib
import random
import sys
from collections import deque
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import streamflow.partitions.loading  # noqa: F401
from streamflow.engines import lanes
from streamflow.kernels import collectives, linear, native
from tests.gpu import interpreter  # noqa: F401
from tests.sync_guard import no_host_sync

from .races import RaceDetector, Timeline, tensors_among


class Stream(Timeline):
    def __init__(self, gpu, priority=0):
        super().__init__()
        self.priority, self.cuda_stream = priority, len(gpu.streams)
        self.gpu, self.events = gpu, deque()
        gpu.streams.append(self)

    def wait_stream(self, stream):
        self.learn(stream.clock)

    def record_event(self):
        self.events.append(event := Event(self))
        return event

    def synchronize(self):
        self.record_event().synchronize()


class Event:
    def __init__(self, stream):
        self._stream, self._clock, self._done = stream, dict(stream.clock), False
        self._polls = stream.gpu.rng.randint(*stream.gpu.delays)

    def query(self):
        self._polls -= 1
        if self._polls < 0:
            self._complete()
        return self._done

    def synchronize(self):
        self._stream.gpu.stalls += not self._done
        self._complete()

    def _complete(self):
        while not self._done:
            self._stream.events.popleft()._done = True
        self._stream.gpu.host.learn(self._clock)


class Graph(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.launches, self._gpu, self._made = [], gpu, []

    def pool(self):
        return self._stream

    def capture_begin(self, pool, capture_error_mode):
        self._stream = self._gpu.current
        assert self._stream is not self._gpu.streams[0], "the default stream cannot be captured"
        assert pool in (None, self._stream), "graphs that can run at the same time must not share memory"
        self._gpu.capturing, self._modes = self, contextlib.ExitStack()
        self._modes.enter_context(self)

    def capture_end(self):
        self._modes.close()
        self._gpu.capturing = None
        for tensor in self._made:  # a capture computes nothing
            tensor.untyped_storage().fill_(0xFF)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = {tensor.untyped_storage().data_ptr() for tensor in tensors_among((args, kwargs))}
        made = [tensor for tensor in tensors_among(result) if tensor.untyped_storage().data_ptr() not in given]
        self._made += made

        def launch():
            again = func(*args, **(kwargs or {}))
            for recorded, fresh in zip(tensors_among(result), tensors_among(again), strict=True) if made else ():
                recorded.copy_(fresh)

        if func._schema.is_mutable or (made and "empty" not in func.__name__):
            self.launches.append(launch)
        return result

    def replay(self):
        assert self._gpu.current is self._stream
        self._gpu.replays += 1
        for launch in self.launches:
            launch()


class StandIn(contextlib.ExitStack):
    def __init__(self, seed=0, delays=(0, 8)):
        super().__init__()
        self.rng, self.delays = random.Random(seed), delays
        self.host, self.streams, self.capturing, self.races = Timeline(), [], None, None
        self.replays = self.stalls = 0
        """`stalls` counts the times that the host stopped to wait."""
        self.current = Stream(self)
        self._guards = []

    def __enter__(self):
        from streamflow.kernels.gpu import launching

        replacements = {
            "Stream": lambda device, priority: Stream(self, priority),
            "CUDAGraph": lambda: Graph(self),
            "current_stream": lambda device=None: self.current,
            "set_stream": lambda stream: setattr(self, "current", stream),
            "set_sync_debug_mode": self._set_sync_debug_mode,
            "mem_get_info": lambda: ((2 << 30) + (8 << 20), 4 << 30),
        }
        patches = [(torch.cuda, name, value) for name, value in replacements.items()]
        patches += [(native, "kernels", None), (lanes.CudaLane, "entered", None)]
        patches += [(linear, layout, lambda weight, bias: None) for layout in ("_half_storage", "_onednn")]
        patches += [(launching, "launch", self.recordable(launching.launch))]
        patches += [(collectives, "_collective", self.recordable(collectives._collective))]
        patches += [(lanes.CudaLane, "_pinned", lambda lane, shape, dtype: _pinned(shape, dtype))]
        patches += [(torch.Tensor, "record_stream", lambda tensor, stream: self._record_stream(tensor, stream))]
        users = [
            m
            for name, m in sys.modules.items()
            if name.startswith(("streamflow.", "__main__")) and "open_lane" in vars(m)
        ]
        patches += [(module, "open_lane", lanes.CudaLane) for module in users]
        for patch in patches:
            self.enter_context(mock.patch.object(*patch))
        return self

    def detect_races(self):
        self.races = self.enter_context(RaceDetector(self))

    def recordable(self, launch):
        """For what writes past torch's dispatcher."""

        def unseen(*arguments, **options):
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                launch(*arguments, **options)

        def run(*arguments, **options):
            if self.capturing:
                self.capturing.launches.append(lambda: unseen(*arguments, **options))
            unseen(*arguments, **options)

        return run

    def _set_sync_debug_mode(self, mode):
        if mode == "error":
            self._guards.append(no_host_sync())
            self._guards[-1].__enter__()
        else:
            self._guards.pop().__exit__(None, None, None)

    def _record_stream(self, tensor, stream):
        if self.races and (memory := getattr(tensor.untyped_storage(), "memory", None)) and memory.holders:
            memory.holders.add(stream)


def _pinned(shape, dtype):
    tensor = torch.empty(shape, dtype=dtype)
    tensor.untyped_storage().memory = None
    return tensor
