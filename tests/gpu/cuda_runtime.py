"""cupy's runtime module over host memory, for arenas that are all in one process.

It checks their ordering.
"""

import ctypes
import itertools
import os

import numpy as np

from streamflow.transport.arena import create_arena

from .races import Memory


class Runtime:
    memcpyDefault = 4
    eventDisableTiming = 2
    eventInterprocess = 4

    def __init__(self, gpu):
        self._gpu = gpu
        self._blocks = []
        self._events = {}
        self._slots = {}
        self._numbers = itertools.count(1)

    def setDevice(self, device):
        pass

    def malloc(self, size):
        self._blocks.append(ctypes.create_string_buffer(size))
        return ctypes.addressof(self._blocks[-1])

    def eventCreateWithFlags(self, flags):
        assert flags == self.eventInterprocess | self.eventDisableTiming
        self._events[event := next(self._numbers)] = {}
        return event

    def ipcGetMemHandle(self, devPtr):
        assert devPtr in map(ctypes.addressof, self._blocks), "a handle names a whole block"
        return devPtr.to_bytes(64)

    def ipcGetEventHandle(self, event):
        return event.to_bytes(64)

    def ipcOpenMemHandle(self, handle):
        return int.from_bytes(handle)

    def ipcOpenEventHandle(self, handle):
        return int.from_bytes(handle)

    def ipcCloseMemHandle(self, devPtr):
        pass

    def eventRecord(self, event, stream):
        self._events[event] = dict(self._gpu.streams[stream].clock)

    def streamWaitEvent(self, stream, event):
        self._gpu.streams[stream].learn(self._events[event])

    def memcpyAsync(self, dst, src, size, kind, stream):
        for address, writes in ((src, False), (dst, True)) if (races := self._gpu.races) else ():
            in_arena = any(
                0 <= address - ctypes.addressof(block) < len(block) for block in self._blocks
            )
            memory = (
                self._slots.setdefault(address, Memory())
                if in_arena
                else races.by_address.get(address)
            )
            races.touch(memory, self._gpu.streams[stream], writes, "a copy")
        ctypes.memmove(dst, src, size)


class SharedRuntime(Runtime):
    """The same between processes. Copies are done at once, so events have nothing to order."""

    def malloc(self, size):
        os.ftruncate(descriptor := create_arena(), size)
        self._handle = f"/proc/{os.getpid()}/fd/{descriptor}".encode().ljust(64)
        return self.ipcOpenMemHandle(self._handle)

    def ipcGetMemHandle(self, devPtr):
        return self._handle

    def ipcOpenMemHandle(self, handle):
        self._blocks.append(np.memmap(handle.strip().decode(), mode="r+"))
        return self._blocks[-1].ctypes.data

    def streamWaitEvent(self, stream, event):
        pass
