"""One process's sockets: a pull socket of its own, and a push socket for each peer."""

from collections import deque
from collections.abc import Mapping

import pynng

from .postbox import Message, Postbox

RETRY_SECONDS = 0.005
_SEND_BUFFER_FRAMES = 1024


class Link:
    """Never blocks. Credits bound what can be waiting for a peer, so an outbox needs no limit of its own."""

    def __init__(self, postbox: Postbox, addresses: Mapping[str, str]) -> None:
        self._postbox = postbox
        self._pull = pynng.Pull0(listen=addresses[postbox.name], recv_max_size=0)
        self._peers: dict[str, tuple[pynng.Push0, deque[bytes]]] = {}
        for peer, address in addresses.items():
            if peer != postbox.name:
                push = pynng.Push0(send_buffer_size=_SEND_BUFFER_FRAMES, reconnect_time_min=20, reconnect_time_max=100)
                push.dial(address, block=False)
                self._peers[peer] = push, deque()

    def fileno(self) -> int:
        """Readable while a frame is waiting."""
        return self._pull.recv_fd

    @property
    def connected(self) -> bool:
        return all(push.pipes for push, _ in self._peers.values())

    def receive(self) -> list[Message]:
        messages: list[Message] = []
        while True:
            try:
                frame = self._pull.recv(block=False)
            except pynng.TryAgain:
                return messages
            messages += self._postbox.open(frame)

    def flush(self) -> bool:
        """Send what has been posted. False if a peer's buffer is full: call again within RETRY_SECONDS."""
        for peer, frame in self._postbox.take_frames().items():
            self._peers[peer][1].append(frame)
        sent_all = True
        for push, outbox in self._peers.values():
            try:
                while outbox:
                    push.send(outbox[0], block=False)
                    outbox.popleft()
            except pynng.TryAgain:
                sent_all = False
        return sent_all

    def close(self) -> None:
        self._pull.close()
        for push, _ in self._peers.values():
            push.close()
