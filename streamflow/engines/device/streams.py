"""A partition's queue of work on its device. On a CPU the work is done as it is queued."""

import contextlib
import dataclasses
import gc
import math
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from .later import PASSED, Later, StreamEvent

_ALIGNMENT = 16


class DeviceStream:
    asynchronous = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.busy_since = math.inf
        """By `time.monotonic`, when the work before the next mark was seen to have its turn.

        Infinite if idle.
        """

    def enter(self) -> None:
        """Send the tensor operations that follow to this stream."""

    def visit(self) -> contextlib.AbstractContextManager[None]:
        """The same for a block, which is ordered after what the caller has queued and before what
        it will.
        """
        return contextlib.nullcontext()

    def receive(self, items: Any, source: "DeviceStream") -> None:
        """Make the tensors in `items`, which `source` may still be writing, safe to use here."""

    def share(self, tensor: Tensor) -> Tensor:
        """The same for the result of a `visit`, and the stream that paid it."""
        return tensor

    def upload(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.to(self.device) for tensor in tensors]

    def fetch(self, tensor: Tensor) -> Later[Tensor]:
        return Later(tensor.cpu)

    def record_event(self) -> StreamEvent:
        return PASSED

    def poll(self) -> None:
        """Note which marks have been passed."""

    def drain(self) -> None:
        """Wait for all that is queued."""

    def peak_memory(self, work: Callable[[], object]) -> int:
        """Runs `work`, and returns the most device memory that it took and gave back."""
        work()
        return 0


class CudaStream(DeviceStream):
    """A stream, a second one for uploads, and the memory pool of its graphs, which never run at the
    same time.
    """

    asynchronous = True
    # Mirrors torch's current stream, which is slow to ask for.
    entered: ClassVar["CudaStream | None"] = None

    def __init__(self, device: torch.device, urgent: bool = False) -> None:
        super().__init__(device)
        _configure_libraries()
        self.torch_stream = torch.cuda.Stream(device, priority=-1 if urgent else 0)
        self._uploads = torch.cuda.Stream(device, priority=-1)
        self._marks: deque[StreamEvent] = deque()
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
        if (before := CudaStream.entered) is self:
            yield
            return
        stream = torch.cuda.current_stream(self.device)
        self.torch_stream.wait_stream(stream)
        self.enter()
        try:
            yield
        finally:
            stream.wait_stream(self.torch_stream)
            torch.cuda.set_stream(stream)
            CudaStream.entered = before

    def receive(self, items: Any, source: DeviceStream) -> None:
        if tensors := [
            tensor for tensor in _tensors_in(items) if tensor.device.type == self.device.type
        ]:
            assert isinstance(source, CudaStream)
            self.torch_stream.wait_stream(source.torch_stream)
            for tensor in tensors:
                # Or once dropped, its memory could be reused while we read it.
                tensor.record_stream(self.torch_stream)

    def share(self, tensor: Tensor) -> Tensor:
        tensor.record_stream(torch.cuda.current_stream(self.device))
        return tensor

    def upload(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """In one copy, which runs beside the step that the stream is busy with."""
        if not tensors:
            return []
        starts = [0]
        for tensor in tensors:
            starts.append(starts[-1] + tensor.nbytes + -tensor.nbytes % _ALIGNMENT)

        def parts(packed: Tensor) -> list[Tensor]:
            places = zip(tensors, starts, strict=False)
            return [
                packed[start : start + t.nbytes].view(t.dtype).view(t.shape) for t, start in places
            ]

        host = self._pinned((starts[-1],), torch.uint8)
        for part, tensor in zip(parts(host), tensors, strict=True):
            part.copy_(tensor)
        with self.visit():
            torch.cuda.set_stream(self._uploads)
            try:
                packed = torch.empty_like(host, device=self.device, pin_memory=False).copy_(
                    host, non_blocking=True
                )
            finally:
                torch.cuda.set_stream(self.torch_stream)
            self.torch_stream.wait_stream(self._uploads)
            packed.record_stream(self.torch_stream)
        return parts(packed)

    def fetch(self, tensor: Tensor) -> Later[Tensor]:
        with self.visit():
            host = self._pinned(tensor.shape, tensor.dtype).copy_(tensor, non_blocking=True)
            return Later(lambda: host, self.record_event())

    def record_event(self) -> StreamEvent:
        if not self._marks:
            self.busy_since = time.monotonic()
        self._marks.append(mark := StreamEvent(self, self.torch_stream.record_event()))
        return mark

    def poll(self) -> None:
        while self._marks and self._marks[0].event.query():
            self._marks.popleft().passed = True
            self.busy_since = time.monotonic() if self._marks else math.inf

    def drain(self) -> None:
        self.torch_stream.synchronize()
        self.poll()

    def peak_memory(self, work: Callable[[], object]) -> int:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.device)
        work()
        torch.cuda.empty_cache()
        # What is reserved includes the allocator's waste, but misses tensors that fitted in gaps
        # between the weights.
        reserved = torch.cuda.max_memory_reserved(self.device) - torch.cuda.memory_reserved(
            self.device
        )
        allocated = torch.cuda.max_memory_allocated(self.device) - torch.cuda.memory_allocated(
            self.device
        )
        return max(reserved, allocated)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Returns what replays `work`, which is not run now.

        It must have been run before, under `refusing_syncs`.
        """
        graph = torch.cuda.CUDAGraph()
        collecting = gc.isenabled()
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
            if collecting:
                gc.enable()
        return graph.replay

    @contextlib.contextmanager
    def refusing_syncs(self) -> Iterator[None]:
        """Waiting for the device raises here, and does no harm.

        In a capture, it would leave the stream unusable.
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


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            if not isinstance(part, int | float | str):
                yield from _tensors_in(part)
    elif dataclasses.is_dataclass(value):
        yield from _tensors_in([getattr(value, field.name) for field in dataclasses.fields(value)])
