"""Messages to frames and back: msgpack, with large tensors passed through the arenas."""

import enum
import logging
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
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
Bytes = NDArray[np.uint8]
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


@dataclass
class Frame:
    """All that one flush has for one peer."""

    messages: list[bytes] = field(default_factory=list)
    news: list[Any] = field(default_factory=list)
    """Of the arenas."""
    blobs: list[list[Bytes]] = field(default_factory=list)
    """For each message, its large values that are in no arena."""
    slots: list[tuple[int, int]] = field(default_factory=list)
    """The offsets and sizes of those that are in the sender's host arena."""


@dataclass
class _Load:
    """What goes with the message that is being encoded."""

    peer: str
    blobs: list[Bytes] = field(default_factory=list)
    slots: list[tuple[int, int, int]] = field(default_factory=list)


class Postbox:
    """Collects a step's messages into one frame for each peer. It does no I/O.

    A large value goes through the sender's arena if the peer has that among its `arenas`, itself or as a mirror. The
    reader copies it out at once, so slots return promptly however slow a request is. Otherwise, or when the arena is
    full, it follows the frame. A tensor on a GPU takes the device arena if both ends have opened each other's.
    """

    def __init__(self, name: str, arenas: Mapping[str, Bytes]) -> None:
        self.name = name
        self.arenas = dict(arenas)
        self.slots = Slots(len(arenas[name]))
        self.device_arena: DeviceArena | None = None
        self.uses_device_arena = True
        self.device_tensors_sent = 0
        self._frames: defaultdict[str, Frame] = defaultdict(Frame)
        self._lent: defaultdict[str, set[tuple[int, int]]] = defaultdict(set)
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
        load = _Load(peer)
        try:
            packed = self._pack(message, load)
        except Exception:
            self._free(slot[:2] for slot in load.slots)
            raise
        frame = self._frames[peer]
        frame.messages.append(packed)
        frame.blobs.append(load.blobs)
        for where, offset, size in load.slots:
            self._lent[peer].add((where, offset))
            frame.slots += [(offset, size)] * (where == _HOST)

    def take_frames(self) -> dict[str, Frame]:
        frames, self._frames = self._frames, defaultdict(Frame)
        return dict(frames)

    def open(self, sender: str, frame: Frame) -> list[Message]:
        for item in frame.news:
            match item:
                case ["read", where, offset]:
                    if self.device_arena and where == _DEVICE:
                        self.device_arena.wait_for(sender)
                    self._lent[sender].remove((where, offset))
                    self._free([(where, offset)])
                case ["offered", handles]:
                    self._open_device_arena(sender, handles)
                case ["opened"]:
                    self._device_readers.add(sender)
        return [self._unpack(packed, sender, blobs) for packed, blobs in zip(frame.messages, frame.blobs, strict=True)]

    def forget(self, peer: str) -> None:
        """It is gone, and will read nothing."""
        self._frames.pop(peer, None)
        self._free(self._lent.pop(peer, ()))
        self._device_readers.discard(peer)
        if self.device_arena:
            self.device_arena.close(peer)

    def _tell(self, peer: str, *news: Any) -> None:
        self._frames[peer].news.append(news)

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

    def _pack(self, value: Any, load: _Load) -> bytes:
        def extension(tag: _Tag, fields: Any) -> msgpack.ExtType:
            return msgpack.ExtType(int(tag), self._pack(fields, load))

        def encode(other: Any) -> Any:
            if isinstance(other, Marker):
                return extension(_Tag.MARKER, other.value)
            if isinstance(other, torch.Tensor):
                dtype = str(other.dtype).removeprefix("torch.")
                if (offset := self._store_on_device(other, load.peer)) is not None:
                    load.slots.append((_DEVICE, offset, other.nbytes))
                    self.device_tensors_sent += 1
                    return extension(_Tag.DEVICE_TENSOR, [dtype, list(other.shape), offset])
                raw = other.cpu().contiguous().flatten().as_strided((other.numel(),), (1,)).view(torch.uint8).numpy()
                return extension(_Tag.TENSOR, [dtype, list(other.shape), self._store(raw, load)])
            if isinstance(other, np.ndarray | np.generic) and other.dtype.kind in "biufc":
                raw = np.ascontiguousarray(other).reshape(-1).view(np.uint8)
                return extension(_Tag.ARRAY, [other.dtype.str, list(other.shape), self._store(raw, load)])
            if isinstance(other, KVContext):
                return extension(_Tag.CONTEXT, [other.to_tensor(), other.keys, other.reused])
            if isinstance(other, Later):
                return extension(_Tag.LATER, other.value)
            if type(other) is array:
                return other.tolist()
            if type(other) is tuple:
                return extension(_Tag.TUPLE, list(other))
            raise TypeError(
                f"this {type(other).__name__} cannot cross between processes; "
                "use plain data, tensors, arrays or a KVContext"
            )

        return msgpack.packb(value, default=encode, strict_types=True)

    def _unpack(self, packed: bytes, sender: str, blobs: list[Bytes]) -> Any:
        def decode(tag: int, data: bytes) -> Any:
            fields = self._unpack(data, sender, blobs)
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
            raw = self._load(stored, sender, blobs)
            if tag == _Tag.ARRAY:
                return raw.view(dtype).reshape(shape)
            flat = torch.from_numpy(raw) if len(raw) else torch.empty(0, dtype=torch.uint8)
            return flat.view(getattr(torch, dtype)).view(shape)

        return msgpack.unpackb(packed, ext_hook=decode, strict_map_key=False)

    def _store(self, raw: Bytes, load: _Load) -> bytes | int | list[int]:
        if len(raw) <= _INLINE_BYTES:
            return raw.tobytes()
        if load.peer not in self.arenas or (offset := self.slots.allocate(len(raw))) is None:
            load.blobs.append(raw)
            return len(load.blobs) - 1
        load.slots.append((_HOST, offset, len(raw)))
        self.arenas[self.name][offset : offset + len(raw)] = raw
        return [offset, len(raw)]

    def _load(self, stored: bytes | int | list[int], sender: str, blobs: list[Bytes]) -> Bytes:
        """Memory that nothing else refers to."""
        if isinstance(stored, bytes):
            return np.frombuffer(stored, np.uint8).copy()
        if isinstance(stored, int):
            return blobs[stored]
        offset, size = stored
        self._tell(sender, "read", _HOST, offset)
        return self.arenas[sender][offset : offset + size].copy()
