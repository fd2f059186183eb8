"""Messages to frames and back: msgpack, with large tensors passed through the arenas."""

import enum
import logging
from collections.abc import Iterable, Mapping
from typing import Any

import msgpack
import numpy as np
import torch
from numpy.typing import NDArray

from ..chunk_policies.chunker import Marker
from ..engines import KVContext, Later
from .arena import Slots
from .device_arena import DeviceArena

Message = list[Any]
_INLINE_BYTES = 4096
_HOST, _DEVICE = range(2)

log = logging.getLogger(__name__)


class _Tag(enum.IntEnum):
    MARKER = 0
    TUPLE = 1
    TENSOR = 2
    ARRAY = 3
    CONTEXT = 4
    DEVICE_TENSOR = 5
    LATER = 6


class Postbox:
    """Collects a step's messages into one frame for each peer. It does no I/O.

    A frame is the sender's name, news of the arenas, and the messages. A reader copies a tensor out at once, so slots
    return promptly however slow a request is; when the arena is full, bytes ride in the frame.
    A tensor on a GPU takes the device arena if both ends have opened each other's and it has room, else the host's.
    """

    def __init__(self, name: str, arenas: Mapping[str, NDArray[np.uint8]]) -> None:
        self.name = name
        self.slots = Slots(len(arenas[name]))
        self.device_arena: DeviceArena | None = None
        self.uses_device_arena = True
        self.device_tensors_sent = 0
        self._arenas = arenas
        self._messages: dict[str, list[bytes]] = {}
        self._news: dict[str, list[Any]] = {}
        self._device_readers: set[str] = set()

    @property
    def slots_held(self) -> int:
        return len(self.slots) + (len(self.device_arena.slots) if self.device_arena else 0)

    def offer_device_arena(self, peers: Iterable[str]) -> None:
        if self.device_arena:
            for peer in peers:
                self._tell(peer, "offered", self.device_arena.handles)

    def post(self, peer: str, message: Message) -> None:
        """Encodes at once, so that a value which cannot travel raises in the stage that wrote it."""
        slots: list[tuple[int, int]] = []
        try:
            packed = self._pack(message, peer, slots)
        except Exception:
            self._free(slots)
            raise
        self._messages.setdefault(peer, []).append(packed)

    def take_frames(self) -> dict[str, bytes]:
        frames = {
            peer: msgpack.packb([self.name, self._news.get(peer, []), self._messages.get(peer, [])])
            for peer in (*self._messages, *self._news)
        }
        self._messages, self._news = {}, {}
        return frames

    def open(self, frame: bytes) -> list[Message]:
        sender, news, messages = msgpack.unpackb(frame)
        for item in news:
            match item:
                case ["read", where, offset]:
                    if self.device_arena and where == _DEVICE:
                        self.device_arena.wait_for(sender)
                    self._free([(where, offset)])
                case ["offered", handles]:
                    self._open_device_arena(sender, handles)
                case ["opened"]:
                    self._device_readers.add(sender)
        return [self._unpack(message, sender) for message in messages]

    def _tell(self, peer: str, *news: Any) -> None:
        self._news.setdefault(peer, []).append(news)

    def _open_device_arena(self, peer: str, handles: list[bytes]) -> None:
        try:
            if self.device_arena:
                self.device_arena.open(peer, handles)
                self._tell(peer, "opened")
        except RuntimeError as error:
            log.warning("The GPU memory of worker %s cannot be opened (%s), so tensors go by the host.", peer, error)

    def _free(self, slots: Iterable[tuple[int, int]]) -> None:
        for where, offset in slots:
            (self.device_arena.slots if self.device_arena and where == _DEVICE else self.slots).free(offset)

    def _store_on_device(self, tensor: torch.Tensor, peer: str) -> int | None:
        arena = self.device_arena
        if not (arena and self.uses_device_arena and peer in self._device_readers and arena.reaches(peer)):
            return None
        return arena.write(tensor) if tensor.device.type == arena.device.type and tensor.numel() else None

    def _pack(self, value: Any, peer: str, slots: list[tuple[int, int]]) -> bytes:
        def extension(tag: _Tag, fields: Any) -> msgpack.ExtType:
            return msgpack.ExtType(int(tag), self._pack(fields, peer, slots))

        def encode(other: Any) -> Any:
            if isinstance(other, Marker):
                return extension(_Tag.MARKER, other.value)
            if isinstance(other, torch.Tensor):
                dtype = str(other.dtype).removeprefix("torch.")
                if (offset := self._store_on_device(other, peer)) is not None:
                    slots.append((_DEVICE, offset))
                    self.device_tensors_sent += 1
                    return extension(_Tag.DEVICE_TENSOR, [dtype, list(other.shape), offset])
                raw = other.cpu().contiguous().flatten().as_strided((other.numel(),), (1,)).view(torch.uint8).numpy()
                return extension(_Tag.TENSOR, [dtype, list(other.shape), self._store(raw, slots)])
            if isinstance(other, np.ndarray | np.generic) and other.dtype.kind in "biufc":
                raw = np.ascontiguousarray(other).reshape(-1).view(np.uint8)
                return extension(_Tag.ARRAY, [other.dtype.str, list(other.shape), self._store(raw, slots)])
            if isinstance(other, KVContext):
                return extension(_Tag.CONTEXT, [other.to_tensor(), other.keys, other.reused])
            if isinstance(other, Later):
                return extension(_Tag.LATER, other.value)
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
                case _Tag.LATER:
                    return Later(lambda: fields)
            dtype, shape, stored = fields
            if tag == _Tag.DEVICE_TENSOR and self.device_arena:
                self._tell(sender, "read", _DEVICE, stored)
                return self.device_arena.read(sender, stored, shape, getattr(torch, dtype))
            if tag == _Tag.ARRAY:
                return self._load(stored, sender).copy().view(dtype).reshape(shape)
            tensor = torch.empty(shape, dtype=getattr(torch, dtype))
            tensor.view(-1).view(torch.uint8).numpy()[:] = self._load(stored, sender)
            return tensor

        return msgpack.unpackb(packed, ext_hook=decode, strict_map_key=False)

    def _store(self, raw: NDArray[np.uint8], slots: list[tuple[int, int]]) -> bytes | list[int]:
        if len(raw) <= _INLINE_BYTES or (offset := self.slots.allocate(len(raw))) is None:
            return raw.tobytes()
        slots.append((_HOST, offset))
        self._arenas[self.name][offset : offset + len(raw)] = raw
        return [offset, len(raw)]

    def _load(self, stored: bytes | list[int], sender: str) -> NDArray[np.uint8]:
        if isinstance(stored, bytes):
            return np.frombuffer(stored, np.uint8)
        offset, size = stored
        self._tell(sender, "read", _HOST, offset)
        return self._arenas[sender][offset : offset + size]
