"""What nng carries: a signed header and, for a piece of a large value, its bytes.

Those bytes need no signature. Between hosts they are inside TLS, and within a host the socket is in
a private folder.
"""

import contextlib
import hashlib
import hmac
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import msgspec
import pynng
from pynng import ffi, lib

MAX_PACKET_BYTES = 1 << 30
_SIGNATURE_BYTES = 16
_LENGTH_BYTES = 4

ArenaKind = Literal["host", "device"]


class Address(NamedTuple):
    epoch: int
    """How many processes have had this name before. Nothing passes between different epochs."""
    host: str | None
    ipc: str
    tcp: str | None = None
    mirrors: tuple[str, dict[str, int]] | None = None
    """Its Mooncake session, and the address of its mirror of each peer's arena."""


class _Tagged(msgspec.Struct, tag=True, array_like=True):
    pass


class SlotRead(_Tagged):
    """The reader has copied a value out of the sender's arena, so its slot is free."""

    arena: ArenaKind
    offset: int


class DeviceArenaOffered(_Tagged):
    handles: list[bytes]


class DeviceArenaOpened(_Tagged):
    """From now on, tensors for this peer may go by CUDA IPC."""


ArenaNotice = SlotRead | DeviceArenaOffered | DeviceArenaOpened


class HelloBody(_Tagged):
    """The first packet of a new process, to a peer that does not know its address."""

    address: Address


class HeartbeatBody(_Tagged):
    status: Any


class FrameBody(_Tagged):
    """All the messages of one flush."""

    messages: list[bytes]
    notices: list[ArenaNotice]
    blob_sizes: list[list[int]]
    """For each message, the sizes of its large values, which follow in pieces."""


class PieceBody(_Tagged):
    """The packet's bytes are the next piece of the last frame's large values."""


Body = HelloBody | HeartbeatBody | FrameBody | PieceBody


class Header(msgspec.Struct, array_like=True):
    sender: str
    sender_epoch: int
    receiver: str
    receiver_epoch: int
    number: int
    """Counts the packets between these two, so that one which is lost or repeated is noticed."""
    body: Body


class Forged(Exception):
    """The packet was not made with this deployment's secret."""


_decoder = msgspec.msgpack.Decoder(Header)


def seal(secret: bytes, header: Header) -> bytes:
    encoded = msgspec.msgpack.encode(header)
    return _signature(secret, encoded) + len(encoded).to_bytes(_LENGTH_BYTES) + encoded


def unseal(secret: bytes, packet: memoryview) -> tuple[Header, memoryview]:
    """The header and the bytes after it. Nothing is decoded until it is known to be ours."""
    start = _SIGNATURE_BYTES + _LENGTH_BYTES
    stop = start + int.from_bytes(packet[_SIGNATURE_BYTES:start])
    if stop > len(packet):
        raise Forged
    encoded = packet[start:stop]
    if not hmac.compare_digest(packet[:_SIGNATURE_BYTES], _signature(secret, encoded)):
        raise Forged
    return _decoder.decode(encoded), packet[stop:]


def _signature(secret: bytes, encoded: bytes | memoryview) -> bytes:
    return hashlib.blake2b(encoded, key=secret, digest_size=_SIGNATURE_BYTES).digest()


# These two use nng's own messages, since pynng's would copy the bytes once more at each end.
def try_send(socket: pynng.Socket, *parts: bytes | memoryview) -> bool:
    """False if the socket's queue is full."""
    buffers = [ffi.from_buffer(part) for part in parts]
    message = ffi.new("nng_msg **")
    pynng.exceptions.check_err(lib.nng_msg_alloc(message, 0))
    pynng.exceptions.check_err(lib.nng_msg_reserve(message[0], sum(map(len, buffers))))
    for buffer in buffers:
        lib.nng_msg_append(message[0], buffer, len(buffer))
    failed = lib.nng_sendmsg(socket.socket, message[0], lib.NNG_FLAG_NONBLOCK)
    if failed:
        lib.nng_msg_free(message[0])
    return not failed


@contextlib.contextmanager
def try_receive(socket: pynng.Socket) -> Iterator[memoryview | None]:
    """The view is good only within the block."""
    message = ffi.new("nng_msg **")
    if lib.nng_recvmsg(socket.socket, message, lib.NNG_FLAG_NONBLOCK):
        yield None
        return
    try:
        yield memoryview(ffi.buffer(lib.nng_msg_body(message[0]), lib.nng_msg_len(message[0])))
    finally:
        lib.nng_msg_free(message[0])
