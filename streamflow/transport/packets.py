"""What nng carries: a signed header, and after it, for a piece of a large value, its bytes.

Those need no signature: between hosts they are inside TLS, and within a host the socket is in a private folder.
"""

import contextlib
import hashlib
import hmac
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgpack
import pynng
from pynng import ffi, lib

LARGEST_PACKET = 1 << 30
_SIGNATURE, _LENGTH = 16, 4


class Header(NamedTuple):
    sender: str
    sender_epoch: int
    receiver: str
    receiver_epoch: int
    number: int
    """Counts the packets between these two, so that one which is lost or repeated is noticed."""
    kind: str
    body: Any


class Forged(Exception):
    """The packet was not made with this deployment's secret."""


def seal(secret: bytes, header: Header) -> bytes:
    packed = msgpack.packb(header)
    return _signature(secret, packed) + len(packed).to_bytes(_LENGTH) + packed


def unseal(secret: bytes, packet: memoryview) -> tuple[Header, memoryview]:
    """Nothing is decoded until it is known to be ours."""
    start = _SIGNATURE + _LENGTH
    stop = start + int.from_bytes(packet[_SIGNATURE:start])
    if stop > len(packet) or not hmac.compare_digest(packet[:_SIGNATURE], _signature(secret, packet[start:stop])):
        raise Forged
    return Header(*msgpack.unpackb(packet[start:stop])), packet[stop:]


def _signature(secret: bytes, packed: bytes | memoryview) -> bytes:
    return hashlib.blake2b(packed, key=secret, digest_size=_SIGNATURE).digest()


# These two use nng's own messages, since pynng's would copy the bytes once more at each end.
def try_send(socket: pynng.Socket, *parts: Any) -> bool:
    message, buffers = ffi.new("nng_msg **"), list(map(ffi.from_buffer, parts))
    pynng.exceptions.check_err(lib.nng_msg_alloc(message, 0) or lib.nng_msg_reserve(message[0], sum(map(len, buffers))))
    for buffer in buffers:
        lib.nng_msg_append(message[0], buffer, len(buffer))
    if failed := lib.nng_sendmsg(socket.socket, message[0], lib.NNG_FLAG_NONBLOCK):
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
