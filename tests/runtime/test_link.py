"""Two links over real sockets, and a third socket that stands for a faulty network."""

import contextlib
import random
import select
import socket
import threading

import numpy as np
import pynng
import pytest
import torch

from streamflow.transport import tls
from streamflow.transport.link import Link
from streamflow.transport.packets import Address, FrameBody, Header, seal
from streamflow.transport.serializer import Payload, Serializer
from tests.damage import garbled, within_megabytes
from tests.helpers import eventually

SECRET = b"sesame"


class End:
    def __init__(self, name, folder, epoch=0):
        self.name = name
        self.serializer = Serializer(name, {name: np.zeros(64, np.uint8)})
        self.heard = []
        self.link = Link(
            self.serializer,
            SECRET,
            Address(epoch, name, f"ipc://{folder}/{name}{epoch}"),
            "127.0.0.1",
        )

    def meet(self, *others):
        self.link.set_peers({other.name: other.link.address for other in others}, monitor="")

    def send(self, other, message):
        self.serializer.post(other.name, Payload(message))
        assert eventually(self.link.flush)

    def receive(self):
        return [message.value for message in self.link.receive()]

    def hears(self, count):
        while len(self.heard) < count and select.select([self.link], [], [], 20)[0]:
            self.heard += self.receive()
        return self.heard


@pytest.fixture
def end(tmp_path_factory):
    folder = tmp_path_factory.mktemp("l")
    with contextlib.ExitStack() as stack:

        def end(name, epoch=0):
            stack.callback((made := End(name, folder, epoch)).link.close)
            return made

        yield end


@pytest.fixture
def far(end):
    (far := end("far")).meet(end("near"))
    with pynng.Push0(send_buffer_size=4096) as far.wire:
        tls.dial(far.wire, far.link.address.tcp, SECRET)
        yield far


def packet(number, text, secret=SECRET, epoch=0, receiver="far"):
    (serializer := Serializer("near", {"near": np.zeros(64, np.uint8)})).post(
        "far", Payload([text])
    )
    body = FrameBody(serializer.take_frames()["far"].messages, [], [[]])
    return seal(secret, Header("near", epoch, receiver, 0, number, body))


def test_a_tensor_of_several_pieces_crosses_between_hosts(end):
    near = end("near")
    far = end("far")
    tensor = torch.randn(700_000)
    near.meet(far), far.meet(near)
    near.send(far, [tensor, "and more"])
    ((received, more),) = far.hears(1)
    assert torch.equal(received, tensor) and more == "and more"


class Tap(contextlib.ExitStack):
    """Passes connections on to a link, and keeps what went towards it.

    It may flip the byte at `spoil`.
    """

    def __init__(self, url, spoil=None):
        super().__init__()
        self.seen = bytearray()
        self._spoil = spoil
        self._listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self._far_address = ("127.0.0.1", port_of(url))
        self.url = f"{url.rpartition(':')[0]}:{self._listener.getsockname()[1]}"
        self.hung_up = False
        """Whether the connection that had the flipped byte has ended."""
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        """nng dials again if a handshake fails."""
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = socket.create_connection(self._far_address)
                with near, far, contextlib.suppress(OSError):
                    self._relay(near, far)
                self.hung_up = bool(self._spoil) and len(self.seen) > self._spoil

    def _relay(self, near, far):
        while data := (source := select.select([near, far], [], [])[0][0]).recv(1 << 16):
            if source is far:
                near.sendall(data)
                continue
            start = len(self.seen)
            self.seen += data
            if self._spoil and start <= self._spoil < len(self.seen):
                self.seen[self._spoil] ^= 1
            far.sendall(self.seen[start:])


def port_of(url):
    return int(url.rpartition(":")[2])


def test_nothing_between_hosts_can_be_read_on_the_wire(end):
    near = end("near")
    far = end("far")
    tensor = torch.full((50_000,), ord("A"), dtype=torch.uint8)
    with Tap(far.link.address.tcp) as tap:
        (
            near.link.set_peers({"far": far.link.address._replace(tcp=tap.url)}, monitor=""),
            far.meet(near),
        )
        near.send(far, [tensor, "a private word"])
        assert torch.equal(far.hears(1)[0][0], tensor)
    assert len(tap.seen) > len(tensor)
    assert b"A" * 8 not in tap.seen and b"private" not in tap.seen


def test_a_tensor_that_is_changed_on_the_wire_is_not_delivered(end):
    near = end("near")
    far = end("far")
    with Tap(far.link.address.tcp, spoil=30_000) as tap:
        (
            near.link.set_peers({"far": far.link.address._replace(tcp=tap.url)}, monitor=""),
            far.meet(near),
        )
        near.send(far, [torch.zeros(50_000, dtype=torch.uint8)])
        # It hangs up.
        assert eventually(lambda: far.heard.extend(far.receive()) or tap.hung_up)
    assert [*far.heard, *far.receive()] == []


def test_only_a_peer_with_the_secret_can_connect_and_others_do_not_hold_it_up(end):
    near = end("near")
    far = end("far")
    url = far.link.address.tcp
    with pynng.Push0() as plain, pytest.raises(pynng.NNGException):
        plain.dial(url.removeprefix("tls+"), block=True)
    with pynng.Push0() as guesser, pytest.raises(pynng.NNGException):
        guesser.tls_config = tls._config(pynng.TLSConfig.MODE_CLIENT, b"guess")
        guesser.dial(url, block=True)
    with socket.create_connection(("127.0.0.1", port_of(url))):  # it says nothing
        near.meet(far), far.meet(near)
        near.send(far, ["hello"])
        assert far.hears(1) == [["hello"]]


def test_packets_that_are_forged_repeated_or_for_another_are_dropped(far, caplog):
    for each in (
        packet(0, "forged", b"guess"),
        packet(0, "astray", receiver="x"),
        *[packet(0, "a")] * 2,
        packet(1, "b"),
    ):
        far.wire.send(each)
    assert far.hears(2) == [["a"], ["b"]]
    assert "lack this deployment's secret" in caplog.text


def test_a_lost_packet_is_a_fault_and_nothing_after_it_is_delivered(far):
    for each in (packet(0, "a"), packet(2, "c"), packet(1, "b")):
        far.wire.send(each)
    assert far.hears(1) == [["a"]]
    assert eventually(lambda: far.heard.extend(far.receive()) or far.link.health()["near"].fault)
    assert far.link.health()["near"].fault == "packets were lost"
    assert far.heard == [["a"]]


def test_nothing_from_a_former_process_is_delivered(far, end):
    far.meet(end("near", epoch=1))
    far.wire.send(packet(0, "old")), far.wire.send(packet(0, "new", epoch=1))
    assert far.hears(1) == [["new"]]


def test_what_a_peer_sent_before_it_was_introduced_comes_with_the_introduction(end):
    front = end("front")
    leader = end("leader")
    follower = end("follower")
    front.meet(follower), leader.meet(follower), follower.meet(front)
    leader.send(follower, ["load"])
    assert eventually(lambda: not list(follower.link.receive()) and follower.link._early_packets)
    front.send(follower, ["peers"])
    heard = []
    while not heard:
        for message in follower.link.receive():
            heard.append(message.value)
            follower.meet(front, leader)
    assert heard == [["peers"], ["load"]]


def test_damaged_packets_cost_nothing(far):
    rng = random.Random(0)
    whole = packet(0, "spoilt")
    damaged = [
        each
        for _ in range(2000)
        if not (each := garbled(rng, whole, [b"\xff" * 4])).startswith(whole)
    ]
    with within_megabytes(4):
        for each in [*damaged, packet(0, "sound")]:
            far.wire.send(each)
        assert far.hears(1) == [["sound"]]
