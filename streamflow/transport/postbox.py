"""Messages to frames and back: msgpack, with large tensors passed through the arenas."""

import enum
from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np
import torch
from numpy.typing import NDArray

from ..chunk_policies.chunker import Marker
from ..engines import KVContext
from .arena import Slots

Message = list[Any]
_INLINE_BYTES = 4096


class _Tag(enum.IntEnum):
    MARKER = 0
    TUPLE = 1
    TENSOR = 2
    ARRAY = 3
    CONTEXT = 4


class Postbox:
    """Collects a step's messages into one frame for each peer. It does no I/O.

    A frame is the sender's name, the slots that it has finished reading, and the messages. A reader copies a tensor
    out at once, so slots return promptly however slow a request is; when the arena is full, bytes ride in the frame.
    """

    def __init__(self, name: str, arenas: Mapping[str, NDArray[np.uint8]]) -> None:
        self.name = name
        self.slots = Slots(len(arenas[name]))
        self._arenas = arenas
        self._messages: dict[str, list[bytes]] = {}
        self._read_slots: dict[str, list[int]] = {}

    def post(self, peer: str, message: Message) -> None:
        """Encodes at once, so that a value which cannot travel raises in the stage that wrote it."""
        slots: list[int] = []
        try:
            packed = self._pack(message, slots)
        except Exception:
            for offset in slots:
                self.slots.free(offset)
            raise
        self._messages.setdefault(peer, []).append(packed)

    def take_frames(self) -> dict[str, bytes]:
        frames = {
            peer: msgpack.packb([self.name, self._read_slots.get(peer, []), self._messages.get(peer, [])])
            for peer in (*self._messages, *self._read_slots)
        }
        self._messages, self._read_slots = {}, {}
        return frames

    def open(self, frame: bytes) -> list[Message]:
        sender, returned_slots, messages = msgpack.unpackb(frame)
        for offset in returned_slots:
            self.slots.free(offset)
        return [self._unpack(message, sender) for message in messages]

    def _pack(self, value: Any, slots: list[int]) -> bytes:
        def extension(tag: _Tag, fields: Any) -> msgpack.ExtType:
            return msgpack.ExtType(int(tag), self._pack(fields, slots))

        def encode(other: Any) -> Any:
            if isinstance(other, Marker):
                return extension(_Tag.MARKER, other.value)
            if isinstance(other, torch.Tensor):
                raw = other.cpu().contiguous().flatten().as_strided((other.numel(),), (1,)).view(torch.uint8).numpy()
                dtype = str(other.dtype).removeprefix("torch.")
                return extension(_Tag.TENSOR, [dtype, list(other.shape), self._store(raw, slots)])
            if isinstance(other, np.ndarray | np.generic) and other.dtype.kind in "biufc":
                raw = np.ascontiguousarray(other).reshape(-1).view(np.uint8)
                return extension(_Tag.ARRAY, [other.dtype.str, list(other.shape), self._store(raw, slots)])
            if isinstance(other, KVContext):
                return extension(_Tag.CONTEXT, [other.to_tensor(), other.keys, other.reused])
            if type(other) is tuple:
                return extension(_Tag.TUPLE, list(other))
            raise TypeError(
                f"this {type(other).__name__} cannot cross between processes; "
                "use plain data, tensors, arrays or a KVContext"
            )

        return msgpack.packb(value, default=encode, strict_types=True)

    def _unpack(self, packed: bytes, sender: str) -> Any:
        def decode(tag: int, data: bytes) -> Any:
            fields = self._unpack(data, sender)
            match tag:
                case _Tag.MARKER:
                    return Marker(fields)
                case _Tag.TUPLE:
                    return tuple(fields)
                case _Tag.CONTEXT:
                    return KVContext.from_tensor(*fields)
            dtype, shape, stored = fields
            if tag == _Tag.ARRAY:
                return self._load(stored, sender).copy().view(dtype).reshape(shape)
            tensor = torch.empty(shape, dtype=getattr(torch, dtype))
            tensor.view(-1).view(torch.uint8).numpy()[:] = self._load(stored, sender)
            return tensor

        return msgpack.unpackb(packed, ext_hook=decode, strict_map_key=False)

    def _store(self, raw: NDArray[np.uint8], slots: list[int]) -> bytes | list[int]:
        if len(raw) <= _INLINE_BYTES or (offset := self.slots.allocate(len(raw))) is None:
            return raw.tobytes()
        slots.append(offset)
        self._arenas[self.name][offset : offset + len(raw)] = raw
        return [offset, len(raw)]

    def _load(self, stored: bytes | list[int], sender: str) -> NDArray[np.uint8]:
        if isinstance(stored, bytes):
            return np.frombuffer(stored, np.uint8)
        offset, size = stored
        self._read_slots.setdefault(sender, []).append(offset)
        return self._arenas[sender][offset : offset + size]
