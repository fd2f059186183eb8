"""A partition's queue of work on its device. On a CPU the work is done as it is queued."""

import contextlib
import dataclasses
import gc
import math
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from .later import PASSED, Later, StreamEvent

_ALIGNMENT = 16


class DeviceStream:
    """Orders a partition's work on a device. This base class is for devices that have no queue."""

    asynchronous = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.busy_since = math.inf
        """When the device was seen to start on the work before the oldest pending event.

        It is a time of `time.monotonic`, and infinite while the stream is idle.
        """

    def enter(self) -> None:
        """Send the tensor operations that follow to this stream."""

    def visit(self) -> contextlib.AbstractContextManager[None]:
        """Sends a block's tensor operations to this stream.

        They run after what the caller has queued, and before what it queues next.
        """
        return contextlib.nullcontext()

    def receive(self, items: object, source: "DeviceStream") -> None:
        """Make the tensors in `items`, which `source` may still be writing, safe to use here."""

    def share(self, tensor: Tensor) -> Tensor:
        """Makes a tensor that was made during a `visit` safe to use on the caller's stream."""
        return tensor

    def upload(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.to(self.device) for tensor in tensors]

    def fetch(self, tensor: Tensor) -> Later[Tensor]:
        return Later(tensor.cpu)

    def record_event(self) -> StreamEvent:
        return PASSED

    def poll(self) -> None:
        """Sets `passed` on the events that the device has reached."""

    def drain(self) -> None:
        """Wait for all that is queued."""

    def peak_memory(self, work: Callable[[], object]) -> int:
        """Runs `work`, and returns the most device memory that it took and gave back."""
        work()
        return 0


class _CudaEvent(StreamEvent):
    __slots__ = ("torch_event",)

    def __init__(self, stream: DeviceStream, torch_event: torch.cuda.Event) -> None:
        self.stream = stream
        self.passed = False
        self.torch_event = torch_event

    def wait(self) -> None:
        self.torch_event.synchronize()


class CudaStream(DeviceStream):
    """Owns a CUDA stream, a second one for uploads, and a memory pool for its graphs.

    The graphs can share the pool because they never run at the same time.
    """

    asynchronous = True
    # Mirrors torch's current stream, which is slow to ask for.
    entered: ClassVar["CudaStream | None"] = None

    def __init__(self, device: torch.device, urgent: bool = False) -> None:
        super().__init__(device)
        _configure_libraries()
        self.torch_stream = torch.cuda.Stream(device, priority=-1 if urgent else 0)
        self._uploads = torch.cuda.Stream(device, priority=-1)
        self._events: deque[_CudaEvent] = deque()
        self._pool = torch.cuda.graph_pool_handle()
        # Destroying a graph, even one whose capture failed, frees the cuBLAS workspace of its
        # stream, into which the others still replay (pytorch issue 193402). So all are kept.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def enter(self) -> None:
        if CudaStream.entered is not self:
            torch.cuda.set_stream(self.torch_stream)
            CudaStream.entered = self

    @contextlib.contextmanager
    def visit(self) -> Iterator[None]:
        previous = CudaStream.entered
        if previous is self:
            yield
            return
        callers_stream = torch.cuda.current_stream(self.device)
        self.torch_stream.wait_stream(callers_stream)
        self.enter()
        try:
            yield
        finally:
            callers_stream.wait_stream(self.torch_stream)
            torch.cuda.set_stream(callers_stream)
            CudaStream.entered = previous

    def receive(self, items: object, source: DeviceStream) -> None:
        tensors = [each for each in _tensors_in(items) if each.device.type == self.device.type]
        if not tensors:
            return
        assert isinstance(source, CudaStream)
        self.torch_stream.wait_stream(source.torch_stream)
        for tensor in tensors:
            # Otherwise, once it is dropped, its memory could be reused while this stream reads it.
            tensor.record_stream(self.torch_stream)

    def share(self, tensor: Tensor) -> Tensor:
        tensor.record_stream(torch.cuda.current_stream(self.device))
        return tensor

    def upload(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Uploads them in one copy, which runs beside the step that the stream is busy with."""
        if not tensors:
            return []
        starts = [0]
        for tensor in tensors:
            padding = -tensor.nbytes % _ALIGNMENT
            starts.append(starts[-1] + tensor.nbytes + padding)

        def views_of(packed: Tensor) -> list[Tensor]:
            return [
                packed[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
                for tensor, start in zip(tensors, starts, strict=False)
            ]

        host = self._pinned((starts[-1],), torch.uint8)
        for view, tensor in zip(views_of(host), tensors, strict=True):
            view.copy_(tensor)

        with self.visit():
            torch.cuda.set_stream(self._uploads)
            try:
                packed = torch.empty_like(host, device=self.device, pin_memory=False)
                packed.copy_(host, non_blocking=True)
            finally:
                torch.cuda.set_stream(self.torch_stream)
            self.torch_stream.wait_stream(self._uploads)
            packed.record_stream(self.torch_stream)
        return views_of(packed)

    def fetch(self, tensor: Tensor) -> Later[Tensor]:
        with self.visit():
            host = self._pinned(tensor.shape, tensor.dtype).copy_(tensor, non_blocking=True)
            return Later(lambda: host, self.record_event())

    def record_event(self) -> StreamEvent:
        if not self._events:
            self.busy_since = time.monotonic()
        event = _CudaEvent(self, self.torch_stream.record_event())
        self._events.append(event)
        return event

    def poll(self) -> None:
        while self._events and self._events[0].torch_event.query():
            self._events.popleft().passed = True
            self.busy_since = time.monotonic() if self._events else math.inf

    def drain(self) -> None:
        self.torch_stream.synchronize()
        self.poll()

    def peak_memory(self, work: Callable[[], object]) -> int:
        device = self.device
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        work()
        torch.cuda.empty_cache()
        # What is reserved includes the allocator's waste, but misses tensors that fitted in gaps
        # between the weights.
        reserved = torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)
        allocated = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
        return max(reserved, allocated)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Returns what replays `work`, which is not run now.

        It must have been run before, under `refusing_syncs`.
        """
        graph = torch.cuda.CUDAGraph()
        gc_was_enabled = gc.isenabled()
        self._graphs.append(graph)
        work = torch.inference_mode(torch.is_inference_mode_enabled())(work)
        gc.disable()  # freeing a graph or pinned memory would spoil the capture
        try:
            # This makes the generator's state, which any later capture updates.
            with torch.inference_mode(False):
                graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
                try:
                    work()
                finally:
                    graph.capture_end()
        finally:
            if gc_was_enabled:
                gc.enable()
        return graph.replay

    @contextlib.contextmanager
    def refusing_syncs(self) -> Iterator[None]:
        """Makes any wait for the device raise, which does no harm here.

        In a capture, such a wait would leave the stream unusable.
        """
        with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def _pinned(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """torch does not reuse such memory until the copies that involve it are done."""
        return torch.empty(shape, dtype=dtype, pin_memory=self.device.type == "cuda")


def open_stream(device: torch.device, urgent: bool = False) -> DeviceStream:
    return CudaStream(device, urgent) if device.type == "cuda" else DeviceStream(device)


def _configure_libraries() -> None:
    # By default convolutions round float32 to ten bits, and a vocoder would no longer match its
    # reference.
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_tf32 = False
    # On Hopper torch prefers cuDNN's attention, which stops the worker to build a plan for each new
    # size of image.
    torch.backends.cuda.enable_cudnn_sdp(False)


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        for part in parts:
            if not isinstance(part, int | float | str):
                yield from _tensors_in(part)
    elif dataclasses.is_dataclass(value):
        yield from _tensors_in([getattr(value, field.name) for field in dataclasses.fields(value)])
