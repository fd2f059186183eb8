"""One process's sockets: a pull socket of its own, and a push socket for each peer."""

import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pynng

from . import tls
from .mirrors import Mirrors
from .packets import LARGEST_PACKET, Forged, Header, seal, try_receive, try_send, unseal
from .postbox import Bytes, Frame, Message, Postbox

RETRY_SECONDS = 0.001
PULSE_SECONDS = 0.25
_SEND_BUFFER_PACKETS = 1024
_PIECE_BYTES = 1 << 20
_PACKETS_PER_RECEIVE = 256

log = logging.getLogger(__name__)


class Address(NamedTuple):
    epoch: int
    """How many processes have had this name before. Nothing passes between one of them and a later one's peers."""
    host: str | None
    ipc: str
    tcp: str | None = None
    mirrors: list[Any] | None = None


@dataclass
class _Peer:
    address: Address
    push: pynng.Push0
    pulsed: bool
    pulses: bool
    outbox: deque[tuple[str, Any, Any]] = field(default_factory=deque)
    """Each packet's kind, body and bytes. The kind "transfers" holds back those behind it until Mooncake is done."""
    sent: int = 0
    received: int = 0
    silence: float = 0.0
    fault: str | None = None
    arriving: Frame | None = None
    unfilled: deque[Bytes] = field(default_factory=deque)


class Link:
    """Never blocks. Credits bound what can be waiting for a peer, so an outbox needs no limit of its own."""

    def __init__(
        self, postbox: Postbox, secret: bytes, address: Address, ip: str | None = None, mirrors: Mirrors | None = None
    ) -> None:
        """With an `ip`, it listens there too, for other hosts that have the secret."""
        self._postbox, self._secret, self._mirrors = postbox, secret, mirrors
        self._pull = pynng.Pull0(listen=address.ipc, recv_max_size=LARGEST_PACKET)
        tcp = tls.listen(self._pull, ip, secret) if ip else None
        self.address = address._replace(tcp=tcp, mirrors=mirrors.address if mirrors else None)
        self._peers: dict[str, _Peer] = {}
        self._gone: dict[str, int] = {}
        self._unmet: defaultdict[str, list[tuple[Header, bytes]]] = defaultdict(list)
        self._news: deque[Message] = deque()
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._silence_noted = time.monotonic()
        self._warned = False

    def fileno(self) -> int:
        """Readable while a packet is waiting."""
        return self._pull.recv_fd

    @property
    def connected(self) -> bool:
        return all(peer.push.pipes for peer in self._peers.values())

    def meet(self, roster: Mapping[str, Address], overseer: str) -> list[str]:
        """Make these the peers, and return the new ones. Pulses go to `overseer`, and between hosts."""
        own = self._postbox.name
        for name, peer in list(self._peers.items()):
            if name not in roster or roster[name].epoch != peer.address.epoch:
                self._part_from(name)
        new = [name for name in roster if name != own and name not in self._peers]
        for name in new:
            address, remote = roster[name], roster[name].host != self.address.host
            push = pynng.Push0(send_buffer_size=_SEND_BUFFER_PACKETS, reconnect_time_min=20, reconnect_time_max=100)
            if remote and address.tcp:
                tls.dial(push, address.tcp, self._secret)
            else:
                push.dial(address.ipc, block=False)
            if remote and self._mirrors and address.mirrors:
                self._postbox.arenas[name] = self._mirrors.of[name]
            elif remote:
                self._postbox.arenas.pop(name, None)
            with self._lock:
                self._peers[name] = _Peer(address, push, remote or name == overseer, remote or own == overseer)
            for header, payload in self._unmet.pop(name, ()):
                self._accept(header, memoryview(payload))
        return new

    def greet(self, name: str) -> None:
        """Give this process's address to a peer that does not know it yet."""
        self._send(name, self._peers[name], "hello", self.address)

    def start_pulsing(self, vitals: Callable[[], Any]) -> None:
        """From a thread, so that a long step is not taken for a death."""

        def pulse() -> None:
            while not self._closed.wait(PULSE_SECONDS):
                for name, peer in list(self._peers.items()):
                    if peer.pulsed:
                        self._send(name, peer, "pulse", vitals())

        threading.Thread(target=pulse, name="streamflow-pulse", daemon=True).start()

    def troubles(self) -> dict[str, tuple[int, float, str | None]]:
        """For each peer: its epoch, how long it has been silent if it should pulse, and any fault of its link."""
        now = time.monotonic()
        # Time in which this process did not listen is not the peer's fault.
        passed, self._silence_noted = min(now - self._silence_noted, 2 * PULSE_SECONDS), now
        for peer in self._peers.values():
            peer.silence += passed * peer.pulses
        return {name: (peer.address.epoch, peer.silence, peer.fault) for name, peer in self._peers.items()}

    def receive(self) -> Iterator[Message]:
        """Besides what was posted, there are ["hello", sender, address] and ["pulse", sender, vitals].

        If a message leads to `meet`, what the new peers had sent comes too: no packet may follow to announce it.
        """
        for _ in range(_PACKETS_PER_RECEIVE):
            with try_receive(self._pull) as packet:
                if packet is None:
                    break
                try:
                    self._accept(*unseal(self._secret, packet))
                except Forged:
                    if not self._warned:
                        log.warning("Packets that lack this deployment's secret are arriving. They are dropped.")
                    self._warned = True
        while self._news:
            yield self._news.popleft()

    def flush(self) -> bool:
        """Send what has been posted. False if some of it has to wait: call again within RETRY_SECONDS."""
        for name, frame in self._postbox.take_frames().items():
            if name in self._peers and not self._peers[name].fault:
                self._queue(name, self._peers[name], frame)
            else:
                self._postbox.forget(name)
        return all([self._empty(name, peer) for name, peer in self._peers.items() if peer.outbox])  # noqa: C419

    def close(self) -> None:
        self._closed.set()
        for name in list(self._peers):
            self._part_from(name)
        self._pull.close()

    def _part_from(self, name: str) -> None:
        with self._lock:
            peer = self._peers.pop(name)
            peer.push.close()
        self._gone[name] = peer.address.epoch
        self._postbox.forget(name)

    def _queue(self, name: str, peer: _Peer, frame: Frame) -> None:
        if frame.slots and self._mirrors and peer.address.mirrors and peer.address.host != self.address.host:
            session, mirrors = peer.address.mirrors
            peer.outbox.append(
                ("transfers", self._mirrors.write(session, mirrors[self._postbox.name], frame.slots), b"")
            )
        peer.outbox.append(("frame", [frame.messages, frame.news, [list(map(len, each)) for each in frame.blobs]], b""))
        for blob in (blob for each in frame.blobs for blob in each):
            peer.outbox += [("piece", None, blob[at : at + _PIECE_BYTES]) for at in range(0, len(blob), _PIECE_BYTES)]

    def _empty(self, name: str, peer: _Peer) -> bool:
        while peer.outbox:
            kind, body, payload = peer.outbox[0]
            if kind == "transfers" and self._mirrors:
                try:
                    body[:] = self._mirrors.unfinished(body)
                except OSError as error:
                    peer.fault, peer.outbox = str(error), deque()
                    break
                if body:
                    return False
            elif not self._send(name, peer, kind, body, payload):
                return False
            peer.outbox.popleft()
        return True

    def _send(self, name: str, peer: _Peer, kind: str, body: Any, payload: Any = b"") -> bool:
        with self._lock:
            if self._peers.get(name) is not peer:
                return False
            header = Header(self._postbox.name, self.address.epoch, name, peer.address.epoch, peer.sent, kind, body)
            sent = try_send(peer.push, seal(self._secret, header), payload)
            peer.sent += sent
        return sent

    def _accept(self, header: Header, payload: memoryview) -> None:
        name, peer = header.sender, self._peers.get(header.sender)
        for_another = (header.receiver, header.receiver_epoch) != (self._postbox.name, self.address.epoch)
        if for_another or header.sender_epoch <= self._gone.get(name, -1):
            return
        if peer is None or peer.address.epoch < header.sender_epoch:
            self._unmet[name].append((header, bytes(payload)))
            self._news += [["hello", name, Address(*header.body)]] if header.kind == "hello" else []
            return
        if peer.address.epoch > header.sender_epoch or header.number < peer.received or peer.fault:
            return
        if header.number > peer.received:  # nng reconnects by itself, and says nothing of what was in flight
            peer.fault = "packets were lost"
            return
        peer.received, peer.silence = peer.received + 1, 0.0
        if header.kind == "pulse":
            self._news.append(["pulse", name, header.body])
        elif header.kind != "hello":
            self._assemble(name, peer, header, payload)

    def _assemble(self, name: str, peer: _Peer, header: Header, payload: memoryview) -> None:
        if header.kind == "frame":
            messages, news, sizes = header.body
            peer.arriving = Frame(messages, news, [[np.empty(size, np.uint8) for size in each] for each in sizes])
            peer.unfilled += [blob for each in peer.arriving.blobs for blob in each]
        else:
            rest = peer.unfilled.popleft()
            if len(payload) != min(len(rest), _PIECE_BYTES):
                peer.fault = "a packet was damaged"
                return
            rest[: len(payload)] = np.frombuffer(payload, np.uint8)
            peer.unfilled.extendleft([rest[len(payload) :]] * (len(rest) > len(payload)))
        if peer.arriving and not peer.unfilled:
            self._news += self._postbox.open(name, peer.arriving)
            peer.arriving = None
