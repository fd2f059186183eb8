"""One process's sockets: a pull socket of its own, and a push socket for each peer."""

import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Generic, NamedTuple

import numpy as np
import pynng

from . import tls
from .mooncake import Mirrors
from .packets import (
    MAX_PACKET_BYTES,
    Address,
    Body,
    Forged,
    FrameBody,
    Header,
    HeartbeatBody,
    HelloBody,
    PieceBody,
    seal,
    try_receive,
    try_send,
    unseal,
)
from .serializer import Frame, MessageT, Serializer
from .values import Bytes

RETRY_SECONDS = 0.001
HEARTBEAT_SECONDS = 0.25
_SEND_BUFFER_PACKETS = 1024
_PIECE_BYTES = 1 << 20
_MAX_PACKETS_PER_RECEIVE = 256

log = logging.getLogger(__name__)


class Hello(NamedTuple):
    """From a process that is not a peer yet."""

    sender: str
    address: Address


class Heartbeat(NamedTuple):
    sender: str
    status: object
    """What the sender's `start_heartbeats` was given, as plain data."""


class LinkHealth(NamedTuple):
    epoch: int
    """The peer's."""
    silence: float
    """Seconds since its last packet, if it should be sending heartbeats."""
    fault: str | None


class _Packet(NamedTuple):
    body: Body
    data: bytes | memoryview = b""


@dataclass
class _Transfers:
    """Mooncake writes that must finish before the packets behind them are sent."""

    batches: list[int]


@dataclass
class _Peer:
    address: Address
    push: pynng.Push0
    gets_heartbeats: bool
    sends_heartbeats: bool
    outbox: deque[_Packet | _Transfers] = field(default_factory=deque)
    sent: int = 0
    received: int = 0
    silence: float = 0.0
    fault: str | None = None
    arriving: Frame | None = None
    unfilled: deque[Bytes] = field(default_factory=deque)
    """The parts of the arriving frame's blobs that have yet to come."""


class Link(Generic[MessageT]):
    """Owns the sockets, and delivers each peer's messages in order or reports a fault.

    It never blocks. Credit bounds what can wait for a peer, so an outbox needs no limit.
    """

    def __init__(
        self,
        serializer: Serializer[MessageT],
        secret: bytes,
        address: Address,
        ip: str | None = None,
        mirrors: Mirrors | None = None,
    ) -> None:
        """With an `ip`, it listens there too, for other hosts that have the secret."""
        self.serializer = serializer
        self._name = serializer.name
        self._secret = secret
        self._mirrors = mirrors
        self._pull = pynng.Pull0(listen=address.ipc, recv_max_size=MAX_PACKET_BYTES)
        tcp = tls.listen(self._pull, ip, secret) if ip else None
        self.address = address._replace(tcp=tcp, mirrors=mirrors.address if mirrors else None)

        self._peers: dict[str, _Peer] = {}
        self._last_dead_epoch: dict[str, int] = {}
        self._early_packets: defaultdict[str, list[tuple[Header, bytes]]] = defaultdict(list)
        self._inbox: deque[MessageT | Hello | Heartbeat] = deque()
        self._lock = threading.Lock()  # against the heartbeat's thread
        self._closed = threading.Event()
        self._health_read_at = time.monotonic()
        self._warned_of_forgery = False

    def fileno(self) -> int:
        """Readable while a packet is waiting."""
        return self._pull.recv_fd

    @property
    def connected(self) -> bool:
        return all(peer.push.pipes for peer in self._peers.values())

    def set_peers(self, addresses: Mapping[str, Address], monitor: str) -> list[str]:
        """Returns the new ones. Heartbeats go to `monitor`, and between hosts."""
        for name, peer in list(self._peers.items()):
            if name not in addresses or addresses[name].epoch != peer.address.epoch:
                self._disconnect(name)
        new = [name for name in addresses if name != self._name and name not in self._peers]
        for name in new:
            self._connect(name, addresses[name], monitor)
        return new

    def send_hello(self, name: str) -> None:
        self._send(name, self._peers[name], _Packet(HelloBody(self.address)))

    def start_heartbeats(self, read_status: Callable[[], object]) -> None:
        """From a thread, so that a long step is not taken for a death."""

        def beat() -> None:
            while not self._closed.wait(HEARTBEAT_SECONDS):
                for name, peer in list(self._peers.items()):
                    if peer.gets_heartbeats:
                        self._send(name, peer, _Packet(HeartbeatBody(read_status())))

        threading.Thread(target=beat, name="streamflow-heartbeat", daemon=True).start()

    def health(self) -> dict[str, LinkHealth]:
        now = time.monotonic()
        # Time in which this process did not listen is not the peer's fault.
        elapsed = min(now - self._health_read_at, 2 * HEARTBEAT_SECONDS)
        self._health_read_at = now
        health = {}
        for name, peer in self._peers.items():
            if peer.sends_heartbeats:
                peer.silence += elapsed
            health[name] = LinkHealth(peer.address.epoch, peer.silence, peer.fault)
        return health

    def receive(self) -> Iterator[MessageT | Hello | Heartbeat]:
        """If a message leads to `set_peers`, what the new peers had sent before comes too."""
        for _ in range(_MAX_PACKETS_PER_RECEIVE):
            with try_receive(self._pull) as packet:
                if packet is None:
                    break
                try:
                    self._accept(*unseal(self._secret, packet))
                except Forged:
                    self._warn_of_forgery()
        while self._inbox:
            yield self._inbox.popleft()

    def flush(self) -> bool:
        """Sends what has been posted. If False, some must wait: call again in RETRY_SECONDS."""
        for name, frame in self.serializer.take_frames().items():
            peer = self._peers.get(name)
            if peer and not peer.fault:
                self._queue(peer, frame)
            else:
                self.serializer.forget(name)
        flushed = True
        for name, peer in self._peers.items():
            if peer.outbox and not self._send_outbox(name, peer):
                flushed = False
        return flushed

    def close(self) -> None:
        self._closed.set()
        for name in list(self._peers):
            self._disconnect(name)
        self._pull.close()

    def _connect(self, name: str, address: Address, monitor: str) -> None:
        is_remote = address.host != self.address.host
        push = pynng.Push0(
            send_buffer_size=_SEND_BUFFER_PACKETS, reconnect_time_min=20, reconnect_time_max=100
        )
        if is_remote and address.tcp:
            tls.dial(push, address.tcp, self._secret)
        else:
            push.dial(address.ipc, block=False)

        if is_remote and self._mirrors and address.mirrors:
            self.serializer.arenas[name] = self._mirrors.by_sender[name]
        elif is_remote:
            self.serializer.arenas.pop(name, None)

        with self._lock:
            self._peers[name] = _Peer(
                address,
                push,
                gets_heartbeats=is_remote or name == monitor,
                sends_heartbeats=is_remote or self._name == monitor,
            )
        for header, data in self._early_packets.pop(name, ()):
            self._accept(header, memoryview(data))

    def _disconnect(self, name: str) -> None:
        with self._lock:
            peer = self._peers.pop(name)
            peer.push.close()
        self._last_dead_epoch[name] = peer.address.epoch
        self.serializer.forget(name)

    def _queue(self, peer: _Peer, frame: Frame) -> None:
        is_remote = peer.address.host != self.address.host
        if frame.slots and is_remote and self._mirrors and peer.address.mirrors:
            session, mirrors = peer.address.mirrors
            batches = self._mirrors.write(session, mirrors[self._name], frame.slots)
            peer.outbox.append(_Transfers(batches))

        blob_sizes = [list(map(len, blobs)) for blobs in frame.blobs]
        peer.outbox.append(_Packet(FrameBody(frame.messages, frame.notices, blob_sizes)))
        for blobs in frame.blobs:
            for blob in blobs:
                for start in range(0, len(blob), _PIECE_BYTES):
                    peer.outbox.append(
                        _Packet(PieceBody(), blob[start : start + _PIECE_BYTES].data)
                    )

    def _send_outbox(self, name: str, peer: _Peer) -> bool:
        """False if something is still waiting."""
        while peer.outbox:
            head = peer.outbox[0]
            if isinstance(head, _Transfers):
                assert self._mirrors
                try:
                    head.batches = self._mirrors.unfinished(head.batches)
                except OSError as error:
                    peer.fault = str(error)
                    peer.outbox.clear()
                    break
                if head.batches:
                    return False
            elif not self._send(name, peer, head):
                return False
            peer.outbox.popleft()
        return True

    def _send(self, name: str, peer: _Peer, packet: _Packet) -> bool:
        with self._lock:
            if self._peers.get(name) is not peer:
                return False
            header = Header(
                self._name, self.address.epoch, name, peer.address.epoch, peer.sent, packet.body
            )
            if not try_send(peer.push, seal(self._secret, header), packet.data):
                return False
            peer.sent += 1
            return True

    def _accept(self, header: Header, data: memoryview) -> None:
        name = header.sender
        is_for_us = header.receiver == self._name and header.receiver_epoch == self.address.epoch
        if not is_for_us or header.sender_epoch <= self._last_dead_epoch.get(name, -1):
            return

        peer = self._peers.get(name)
        if peer is None or peer.address.epoch < header.sender_epoch:
            self._early_packets[name].append((header, bytes(data)))
            if isinstance(header.body, HelloBody):
                self._inbox.append(Hello(name, header.body.address))
            return

        is_stale = peer.address.epoch > header.sender_epoch or header.number < peer.received
        if is_stale or peer.fault:
            return
        if header.number > peer.received:
            # nng reconnects by itself, and says nothing of what was in flight.
            peer.fault = "packets were lost"
            return
        peer.received += 1
        peer.silence = 0.0
        self._take_packet(name, peer, header.body, data)

    def _take_packet(self, name: str, peer: _Peer, body: Body, data: memoryview) -> None:
        match body:
            case FrameBody():
                blobs = [[np.empty(size, np.uint8) for size in sizes] for sizes in body.blob_sizes]
                peer.arriving = Frame(body.messages, body.notices, blobs)
                peer.unfilled += [blob for each in blobs for blob in each]
            case PieceBody():
                self._fill(peer, data)
            case HeartbeatBody():
                self._inbox.append(Heartbeat(name, body.status))
        if peer.arriving and not peer.unfilled and not peer.fault:
            self._inbox += self.serializer.decode(name, peer.arriving)
            peer.arriving = None

    def _fill(self, peer: _Peer, piece: memoryview) -> None:
        unfilled = peer.unfilled.popleft()
        if len(piece) != min(len(unfilled), _PIECE_BYTES):
            peer.fault = "a packet was damaged"
            return
        unfilled[: len(piece)] = np.frombuffer(piece, np.uint8)
        if len(unfilled) > len(piece):
            peer.unfilled.appendleft(unfilled[len(piece) :])

    def _warn_of_forgery(self) -> None:
        if not self._warned_of_forgery:
            log.warning(
                "Packets that lack this deployment's secret are arriving. They are dropped."
            )
        self._warned_of_forgery = True
