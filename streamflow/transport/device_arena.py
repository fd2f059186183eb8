"""An arena in GPU memory, through CUDA IPC. Tensors pass between workers without touching the
host.
"""

import contextlib
import importlib
from typing import Any

import torch
from torch import Tensor

from ..engines.device.streams import CudaStream
from .arena import Slots

DEVICE_ARENA_BYTES = 256 << 20


class DeviceArena:
    """All its copies are queued on one stream, and each is followed by a record of one interprocess
    event.

    A handle orders nothing. So a worker waits for a peer's event before it reads a slot that the
    peer has announced, and before it reuses one that the peer has returned. Neither wait stops the
    host.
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
        self._event = self._cuda.eventCreateWithFlags(
            self._cuda.eventInterprocess | self._cuda.eventDisableTiming
        )
        self.handles = [
            self._cuda.ipcGetMemHandle(self._memory),
            self._cuda.ipcGetEventHandle(self._event),
        ]
        self._peers: dict[str, tuple[int, int]] = {}

    def open(self, peer: str, handles: list[bytes]) -> None:
        """Raises RuntimeError if the two devices cannot reach each other."""
        self._peers[peer] = (
            self._cuda.ipcOpenMemHandle(handles[0]),
            self._cuda.ipcOpenEventHandle(handles[1]),
        )

    def close(self, peer: str) -> None:
        """For a peer that has died, whose memory would otherwise stay allocated."""
        if opened := self._peers.pop(peer, None):
            self._stream.drain()
            with contextlib.suppress(RuntimeError):
                self._cuda.ipcCloseMemHandle(opened[0])

    def reaches(self, peer: str) -> bool:
        return peer in self._peers

    def write(self, tensor: Tensor) -> int | None:
        """The tensor's offset, or None if there is no room."""
        tensor = tensor.contiguous()
        if (offset := self.slots.allocate(tensor.nbytes)) is not None:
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
        # Raising here would end the worker. Steps take tensors from the host too.
        except torch.OutOfMemoryError:
            tensor = torch.empty(shape, dtype=dtype)
        self._copy(tensor.data_ptr(), self._peers[peer][0] + offset, tensor.nbytes)
        if tensor.device.type != self.device.type:
            self._stream.drain()
        return tensor

    def wait_for(self, peer: str) -> None:
        self._cuda.streamWaitEvent(self._stream.torch_stream.cuda_stream, self._peers[peer][1])

    def _copy(self, target: int, source: int, size: int) -> None:
        self._cuda.memcpyAsync(
            target, source, size, self._cuda.memcpyDefault, self._stream.torch_stream.cuda_stream
        )
        self._cuda.eventRecord(self._event, self._stream.torch_stream.cuda_stream)
