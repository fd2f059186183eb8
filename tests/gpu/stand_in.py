"""The parts of torch.cuda that streams use, on a CPU, so that the real capture and overlap code
runs without a GPU.

Work is done at once, but events say so only after a random delay. A graph records each operator
with the very tensors that it was given, and replays on those. As on a GPU, a replay sees neither
Python values nor tensors made since. Its device is called "cpu". `simulator.py` builds on it, with
a device of its own that takes time and has a size.
"""

import contextlib
import functools
import random
import sys
import time
from collections import deque
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

import streamflow.partitions.worker.loading  # noqa: F401
from streamflow.engines.device import streams
from streamflow.kernels import collectives, linear, native
from tests.gpu import interpreter  # noqa: F401
from tests.sync_guard import no_host_sync

from .races import RaceDetector, Timeline, tensors_among


class Stream(Timeline):
    def __init__(self, gpu, priority=0):
        super().__init__()
        self.priority = priority
        self.cuda_stream = len(gpu.streams)
        self.gpu = gpu
        self.events = deque()
        self.busy_until = 0.0
        self.cublas_workspace = None
        gpu.streams.append(self)

    def occupy(self, seconds):
        self.busy_until = max(self.busy_until, time.monotonic()) + seconds

    def wait_stream(self, stream):
        self.learn(stream.clock)
        self.busy_until = max(self.busy_until, stream.busy_until)

    def record_event(self):
        self.events.append(event := Event(self))
        return event

    def synchronize(self):
        self.record_event().synchronize()


class Event:
    def __init__(self, stream):
        self._stream = stream
        self._clock = dict(stream.clock)
        self._done = False
        self._polls = stream.gpu.rng.randint(*stream.gpu.delays)
        self._due = stream.busy_until

    def query(self):
        self._polls -= 1
        if self._polls < 0 and time.monotonic() >= self._due:
            self._complete()
        return self._done

    def synchronize(self):
        if not self._done:
            self._stream.gpu.stall()
            time.sleep(max(self._due - time.monotonic(), 0))
        self._complete()

    def _complete(self):
        while not self._done:
            self._stream.events.popleft()._done = True
        self._stream.gpu.host.learn(self._clock)


class Graph(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.launches = []
        self._gpu = gpu
        self._made = []

    def capture_begin(self, pool, capture_error_mode):
        self._stream = self._gpu.current
        assert self._stream is not self._gpu.streams[0], "the default stream cannot be captured"
        self.pool, user = pool, self._gpu.pool_users.setdefault(pool, self._stream)
        assert user is self._stream, "graphs that can run at the same time must not share memory"
        self._gpu.capturing = self
        self._modes = contextlib.ExitStack()
        self._modes.enter_context(self)

    def capture_end(self):
        self._modes.close()
        self._gpu.capturing = None
        for tensor in self._made:  # a capture computes nothing
            tensor.untyped_storage().fill_(0xFF)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = {tensor.untyped_storage().data_ptr() for tensor in tensors_among((args, kwargs))}
        made = [
            tensor
            for tensor in tensors_among(result)
            if tensor.untyped_storage().data_ptr() not in given
        ]
        self._made += addresses_of(made)
        if func._schema.is_mutable or (made and "empty" not in func.__name__):
            recorded = addresses_of((args, kwargs or {}, tensors_among(result) if made else []))
            self.launches.append(functools.partial(_run_again, func, *recorded))
        return result

    def replay(self):
        assert self._gpu.current is self._stream
        self._gpu.replays += 1
        with torch._C.DisableTorchFunction():
            for launch in self.launches:
                launch()


def addresses_of(values):
    """The same memory in other tensor objects, since a graph does not keep its tensors
    allocated.
    """
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        return tree_map_only(torch.Tensor, torch.Tensor.detach, values)


def _run_again(func, args, kwargs, results):
    again = func(*args, **kwargs)
    for recorded, fresh in zip(results, tensors_among(again), strict=True) if results else ():
        recorded.copy_(fresh)


class StandIn(contextlib.ExitStack):
    def __init__(self, seed=0, delays=(0, 8)):
        super().__init__()
        self.rng = random.Random(seed)
        self.delays = delays
        self.host = Timeline()
        self.streams = []
        self.capturing = None
        self.races = None
        self.replays = 0
        self.stalls = 0
        """`stalls` counts the times that the host stopped to wait."""
        self.current = Stream(self)
        self.pool_users = {}
        self._guards = []

    def __enter__(self):
        from streamflow.kernels.gpu import launching

        patches = [(torch.cuda, name, value) for name, value in self._cuda_functions().items()]
        patches += [(native, "kernels", None), (streams.CudaStream, "entered", None)]
        patches += [
            (linear, layout, lambda weight, bias: None) for layout in ("_half_storage", "_onednn")
        ]
        patches += [(launching, "launch", self.recordable(launching.launch))]
        patches += [(collectives, "_collective", self.recordable(collectives._collective))]
        patches += [
            (streams.CudaStream, "_pinned", lambda stream, shape, dtype: _pinned(shape, dtype))
        ]
        patches += [
            (
                torch.Tensor,
                "record_stream",
                lambda tensor, stream: self._record_stream(tensor, stream),
            )
        ]
        for patch in patches + self._device_patches():
            self.enter_context(mock.patch.object(*patch))
        return self

    def _cuda_functions(self):
        sizes = (
            "memory_reserved",
            "max_memory_reserved",
            "memory_allocated",
            "max_memory_allocated",
        )
        return dict.fromkeys((*sizes, "reset_peak_memory_stats"), lambda device=None: 0) | {
            "Stream": as_class(lambda device, priority: Stream(self, priority)),
            "CUDAGraph": as_class(lambda: Graph(self)),
            "graph_pool_handle": object,
            "current_stream": lambda device=None: self.current,
            "set_stream": lambda stream: setattr(self, "current", stream),
            "set_sync_debug_mode": self._set_sync_debug_mode,
            "mem_get_info": lambda: ((2 << 30) + (8 << 20), 4 << 30),
        }

    def _device_patches(self):
        """Device streams on the CPU become CUDA streams."""
        modules = [
            m for name, m in sys.modules.items() if name.startswith(("streamflow.", "__main__"))
        ]
        return [
            (module, "open_stream", streams.CudaStream)
            for module in modules
            if "open_stream" in vars(module)
        ]

    def stall(self):
        self.stalls += 1

    def detect_races(self):
        self.races = self.enter_context(RaceDetector(self))

    def recordable(self, launch):
        """For what writes past torch's dispatcher."""

        def unseen(*arguments, **options):
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                launch(*arguments, **options)

        def run(*arguments, **options):
            if self.capturing:
                self.capturing.launches.append(
                    functools.partial(unseen, *addresses_of(arguments), **options)
                )
            unseen(*arguments, **options)

        return run

    def _set_sync_debug_mode(self, mode):
        if mode == "error":
            self._guards.append(no_host_sync())
            self._guards[-1].__enter__()
        else:
            self._guards.pop().__exit__(None, None, None)

    def _record_stream(self, tensor, stream):
        if (
            self.races
            and (memory := getattr(tensor.untyped_storage(), "memory", None))
            and memory.holders
        ):
            memory.holders.add(stream)


def as_class(make):
    """Libraries that are imported later use torch's classes in their annotations."""
    return type(
        "StandIn", (), {"__new__": lambda cls, *arguments, **options: make(*arguments, **options)}
    )


def _pinned(shape, dtype):
    tensor = torch.empty(shape, dtype=dtype)
    tensor.untyped_storage().memory = None
    return tensor
