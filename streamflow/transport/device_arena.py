"""An arena in GPU memory, through which tensors pass between workers by CUDA IPC."""

import contextlib
import importlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..engines.device.streams import CudaStream
from .arena import Slots

DEVICE_ARENA_BYTES = 256 << 20


class _Peer(NamedTuple):
    """The address of a peer's arena in this process, and its interprocess event."""

    memory: int
    event: int


class DeviceArena:
    """Owns a worker's arena, and its mappings of its peers' arenas.

    All copies are queued on one stream, and the worker's interprocess event is recorded after each.
    An IPC handle orders nothing. So a worker waits for a peer's event before it reads a slot that
    the peer has announced, and before it reuses one that the peer has returned. Neither wait stops
    the host.
    """

    def __init__(self, stream: CudaStream, size: int = DEVICE_ARENA_BYTES) -> None:
        self.slots = Slots(size)
        self.device = stream.device
        self._stream = stream
        self._cuda: Any = importlib.import_module("cupy.cuda.runtime")
        self._cuda.setDevice(stream.device.index or 0)
        # Not from torch, whose blocks hold other tensors too, and with expandable segments cannot
        # be exported.
        self._memory = self._cuda.malloc(size)
        flags = self._cuda.eventInterprocess | self._cuda.eventDisableTiming
        self._event = self._cuda.eventCreateWithFlags(flags)
        self.handles = [
            self._cuda.ipcGetMemHandle(self._memory),
            self._cuda.ipcGetEventHandle(self._event),
        ]
        self._peers: dict[str, _Peer] = {}

    def open(self, peer: str, handles: list[bytes]) -> None:
        """Raises RuntimeError if the two devices cannot reach each other."""
        memory_handle, event_handle = handles
        memory = self._cuda.ipcOpenMemHandle(memory_handle)
        event = self._cuda.ipcOpenEventHandle(event_handle)
        self._peers[peer] = _Peer(memory, event)

    def close(self, peer: str) -> None:
        """Unmaps the arena of a peer that has died, which would otherwise stay allocated."""
        if opened := self._peers.pop(peer, None):
            self._stream.drain()
            with contextlib.suppress(RuntimeError):
                self._cuda.ipcCloseMemHandle(opened.memory)

    def reaches(self, peer: str) -> bool:
        return peer in self._peers

    def write(self, tensor: Tensor) -> int | None:
        """The tensor's offset, or None if there is no room."""
        tensor = tensor.contiguous()
        offset = self.slots.allocate(tensor.nbytes)
        if offset is not None:
            self._stream.torch_stream.wait_stream(torch.cuda.current_stream(self.device))
            tensor.record_stream(self._stream.torch_stream)
            self._copy(self._memory + offset, tensor.data_ptr(), tensor.nbytes)
        return offset

    def read(self, peer: str, offset: int, shape: list[int], dtype: torch.dtype) -> Tensor:
        """A copy, which is ready on this arena's stream."""
        self.wait_for(peer)
        self._stream.enter()
        try:
            tensor = torch.empty(shape, dtype=dtype, device=self.device)
        except torch.OutOfMemoryError:
            # Raising here would end the worker, and steps take tensors from the host too.
            tensor = torch.empty(shape, dtype=dtype)
        self._copy(tensor.data_ptr(), self._peers[peer].memory + offset, tensor.nbytes)
        if tensor.device.type != self.device.type:
            self._stream.drain()
        return tensor

    def wait_for(self, peer: str) -> None:
        self._cuda.streamWaitEvent(self._stream.torch_stream.cuda_stream, self._peers[peer].event)

    def _copy(self, target: int, source: int, size: int) -> None:
        stream = self._stream.torch_stream.cuda_stream
        self._cuda.memcpyAsync(target, source, size, self._cuda.memcpyDefault, stream)
        self._cuda.eventRecord(self._event, stream)
