"""Moves tensors between hosts with Mooncake: by RDMA if there is a card for it, or else by TCP.

A slot of the sender's arena is copied to the same offset in a mirror of it at the reader.
"""

import importlib
import mmap
import os
from collections.abc import Iterable, Sequence

import numpy as np

from .values import Bytes

_SETTINGS = {
    "MC_LOG_LEVEL": "ERROR",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_SLICE_SIZE": str(256 << 10),
}
_DONE = 1
_PENDING = 0


class Mirrors:
    """Owns a process's Mooncake engine, and a mirror of each remote sender's arena.

    Making one raises ImportError or OSError if Mooncake cannot start. Mooncake listens on every
    interface and authenticates nobody, so it is used only if the topology names it.
    """

    def __init__(self, ip: str, arena: Bytes, senders: Sequence[str]) -> None:
        for name, value in _SETTINGS.items():
            os.environ.setdefault(name, value)
        self._engine = importlib.import_module("mooncake.engine").TransferEngine()
        self._arena = arena
        self.by_sender = {
            sender: np.frombuffer(mmap.mmap(-1, len(arena), mmap.MAP_PRIVATE), np.uint8)
            for sender in senders
        }
        # Peers shake hands directly, so there is no metadata server to contact.
        if self._engine.initialize(ip, "P2PHANDSHAKE", "rdma", ""):
            raise OSError(f"its engine could not listen on {ip}")
        for memory in (arena, *self.by_sender.values()):
            if self._engine.register_memory(memory.ctypes.data, len(memory)):
                raise OSError("it could not register memory; for RDMA, raise `ulimit -l`")

        host = f"[{ip}]" if ":" in ip else ip
        session = f"{host}:{self._engine.get_rpc_port()}"
        pointers = {sender: mirror.ctypes.data for sender, mirror in self.by_sender.items()}
        self.address = (session, pointers)

    def write(self, session: str, mirror: int, slots: Iterable[tuple[int, int]]) -> list[int]:
        """Begins to copy each (offset, size) to the reader's mirror. Returns the transfers' ids."""
        submit = self._engine.transfer_submit_write
        source = self._arena.ctypes.data
        return [submit(session, source + offset, mirror + offset, size) for offset, size in slots]

    def unfinished(self, transfers: list[int]) -> list[int]:
        """Returns those that the reader has not yet acknowledged. Raises OSError if one failed."""
        check = self._engine.transfer_check_status
        # An id of 0 means that the transfer could not be submitted.
        states = [check(transfer) if transfer else None for transfer in transfers]
        if set(states) - {_DONE, _PENDING}:
            raise OSError("a Mooncake transfer failed")
        return [each for each, state in zip(transfers, states, strict=True) if state == _PENDING]
