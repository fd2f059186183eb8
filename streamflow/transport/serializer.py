"""Messages to frames and back, with large tensors passed through the arenas. It does no I/O."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import numpy as np
import torch

from . import values
from .arena import Slots
from .device_arena import DeviceArena
from .packets import ArenaKind, ArenaNotice, DeviceArenaOffered, DeviceArenaOpened, SlotRead
from .values import Bytes, Location

_MAX_INLINE_BYTES = 4096

log = logging.getLogger(__name__)

T = TypeVar("T")
MessageT = TypeVar("MessageT")


class Payload(Generic[T]):
    """A field of a message that holds a model's values, which may include tensors."""

    __slots__ = ("value",)

    def __init__(self, value: T) -> None:
        self.value = value


@dataclass
class Frame:
    """All that one flush has for one peer."""

    messages: list[bytes] = field(default_factory=list)
    notices: list[ArenaNotice] = field(default_factory=list)
    blobs: list[list[Bytes]] = field(default_factory=list)
    """For each message, its large values that are in no arena."""
    slots: list[tuple[int, int]] = field(default_factory=list)
    """The offsets and sizes of those that are in the sender's host arena."""


class _Slot(NamedTuple):
    arena: ArenaKind
    offset: int
    size: int


class Serializer(Generic[MessageT]):
    """Owns this process's arena slots, and the frame that is being filled for each peer.

    A large value goes through the sender's arena if the peer has that among its `arenas`, itself or
    as a mirror. The reader copies it out at once, so slots return promptly however slow a request
    is. Otherwise, or when the arena is full, it follows the frame as a blob. A tensor on a GPU
    takes the device arena if the peer has opened it.
    """

    def __init__(self, name: str, arenas: Mapping[str, Bytes], message_type: Any = Payload) -> None:
        """`message_type` is a type for msgspec, such as a union of structs."""
        self.name = name
        self.arenas = dict(arenas)
        self.slots = Slots(len(arenas[name]))
        self.device_arena: DeviceArena | None = None
        self.uses_device_arena = True
        self.device_tensors_sent = 0
        self._encoder = msgspec.msgpack.Encoder(enc_hook=self._pack_payload)
        self._decoder = msgspec.msgpack.Decoder(message_type, dec_hook=self._unpack_payload)
        self._frames: defaultdict[str, Frame] = defaultdict(Frame)
        self._unread_slots: defaultdict[str, set[tuple[ArenaKind, int]]] = defaultdict(set)
        self._device_readers: set[str] = set()
        # Of the message that is being encoded or decoded.
        self._peer = ""
        self._blobs: list[Bytes] = []
        self._new_slots: list[_Slot] = []

    @property
    def slots_held(self) -> int:
        on_device = len(self.device_arena.slots) if self.device_arena else 0
        return len(self.slots) + on_device

    def offer_device_arena(self, peers: Iterable[str]) -> None:
        if self.device_arena:
            for peer in peers:
                self._frames[peer].notices.append(DeviceArenaOffered(self.device_arena.handles))

    def post(self, peer: str, message: MessageT) -> None:
        """Encodes at once, so that a value which cannot travel fails the stage that wrote it."""
        # Reading a KV context under tensor parallelism posts a message of its own meanwhile.
        outer = (self._peer, self._blobs, self._new_slots)
        self._peer = peer
        blobs = self._blobs = []
        slots = self._new_slots = []
        try:
            encoded = self._encoder.encode(message)
        except Exception:
            for slot in slots:
                self._free(slot.arena, slot.offset)
            raise
        finally:
            self._peer, self._blobs, self._new_slots = outer

        frame = self._frames[peer]
        frame.messages.append(encoded)
        frame.blobs.append(blobs)
        for slot in slots:
            self._unread_slots[peer].add((slot.arena, slot.offset))
            if slot.arena == "host":
                frame.slots.append((slot.offset, slot.size))

    def take_frames(self) -> dict[str, Frame]:
        frames = dict(self._frames)
        self._frames.clear()
        return frames

    def decode(self, sender: str, frame: Frame) -> list[MessageT]:
        for notice in frame.notices:
            self._handle_notice(sender, notice)
        messages = []
        self._peer = sender
        for encoded, blobs in zip(frame.messages, frame.blobs, strict=True):
            self._blobs = blobs
            messages.append(self._decoder.decode(encoded))
        self._blobs = []
        return messages

    def forget(self, peer: str) -> None:
        """It is gone, and will read nothing."""
        self._frames.pop(peer, None)
        for arena, offset in self._unread_slots.pop(peer, ()):
            self._free(arena, offset)
        self._device_readers.discard(peer)
        if self.device_arena:
            self.device_arena.close(peer)

    def store(self, data: Bytes) -> Location:
        size = len(data)
        if size <= _MAX_INLINE_BYTES:
            return data.tobytes()
        offset = self.slots.allocate(size) if self._peer in self.arenas else None
        if offset is None:
            self._blobs.append(data)
            return len(self._blobs) - 1
        self._new_slots.append(_Slot("host", offset, size))
        self.arenas[self.name][offset : offset + size] = data
        return [offset, size]

    def store_on_device(self, tensor: torch.Tensor) -> int | None:
        arena = self.device_arena
        if not (arena and self.uses_device_arena and self._peer in self._device_readers):
            return None
        if not arena.reaches(self._peer):
            return None
        if tensor.device.type != arena.device.type or not tensor.numel():
            return None
        offset = arena.write(tensor)
        if offset is not None:
            self._new_slots.append(_Slot("device", offset, tensor.nbytes))
            self.device_tensors_sent += 1
        return offset

    def load(self, location: Location) -> Bytes:
        if isinstance(location, bytes):
            return np.frombuffer(location, np.uint8).copy()
        if isinstance(location, int):
            return self._blobs[location]
        offset, size = location
        self._frames[self._peer].notices.append(SlotRead("host", offset))
        return self.arenas[self._peer][offset : offset + size].copy()

    def load_from_device(self, offset: int, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
        assert self.device_arena
        self._frames[self._peer].notices.append(SlotRead("device", offset))
        return self.device_arena.read(self._peer, offset, shape, dtype)

    def _pack_payload(self, payload: Payload[object]) -> bytes:
        return values.pack(payload.value, self)

    def _unpack_payload(self, _: type, packed: bytes) -> Payload[object]:
        return Payload(values.unpack(packed, self))

    def _handle_notice(self, sender: str, notice: ArenaNotice) -> None:
        match notice:
            case SlotRead(arena, offset):
                if self.device_arena and arena == "device":
                    self.device_arena.wait_for(sender)
                self._unread_slots[sender].remove((arena, offset))
                self._free(arena, offset)
            case DeviceArenaOffered(handles):
                self._open_device_arena(sender, handles)
            case DeviceArenaOpened():
                self._device_readers.add(sender)

    def _open_device_arena(self, peer: str, handles: list[bytes]) -> None:
        if not self.device_arena:
            return
        try:
            self.device_arena.open(peer, handles)
        except RuntimeError as error:
            log.warning(
                "The GPU memory of worker %s cannot be opened (%s), so tensors go by the host.",
                peer,
                error,
            )
        else:
            self._frames[peer].notices.append(DeviceArenaOpened())

    def _free(self, arena: ArenaKind, offset: int) -> None:
        if arena == "device":
            assert self.device_arena
            self.device_arena.slots.free(offset)
        else:
            self.slots.free(offset)
