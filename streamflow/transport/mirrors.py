"""Mooncake between hosts.

It copies a slot of the sender's arena to the same offset in a mirror at the reader.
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
    """By RDMA if there is a card for it, else by TCP. Raises ImportError or OSError if Mooncake
    cannot start.

    Mooncake listens on every interface and authenticates nobody, so only a topology that names it
    gets it.
    """

    def __init__(self, ip: str, arena: Bytes, senders: Sequence[str]) -> None:
        for name, value in _SETTINGS.items():
            os.environ.setdefault(name, value)
        self._engine = importlib.import_module("mooncake.engine").TransferEngine()
        self._arena = arena
        self.of = {
            sender: np.frombuffer(mmap.mmap(-1, len(arena), mmap.MAP_PRIVATE), np.uint8)
            for sender in senders
        }
        # Peers shake hands directly, so there is no metadata server to contact.
        if self._engine.initialize(ip, "P2PHANDSHAKE", "rdma", ""):
            raise OSError(f"its engine could not listen on {ip}")
        if any(
            self._engine.register_memory(each.ctypes.data, len(each))
            for each in (arena, *self.of.values())
        ):
            raise OSError("it could not register memory; for RDMA, raise `ulimit -l`")
        session = f"{f'[{ip}]' if ':' in ip else ip}:{self._engine.get_rpc_port()}"
        self.address = (session, {sender: mirror.ctypes.data for sender, mirror in self.of.items()})

    def write(self, session: str, mirror: int, slots: Iterable[tuple[int, int]]) -> list[int]:
        """Begins the transfers."""
        submit = self._engine.transfer_submit_write
        source = self._arena.ctypes.data
        return [submit(session, source + offset, mirror + offset, size) for offset, size in slots]

    def unfinished(self, transfers: list[int]) -> list[int]:
        """Raises OSError if one has failed.

        One that is done has been acknowledged by its reader.
        """
        states = [
            self._engine.transfer_check_status(transfer) if transfer else None
            for transfer in transfers
        ]
        if set(states) - {_DONE, _PENDING}:
            raise OSError("a Mooncake transfer failed")
        return [
            transfer for transfer, state in zip(transfers, states, strict=True) if state == _PENDING
        ]
