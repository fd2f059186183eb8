"""Each transport between two processes, beside a plain memory copy and a plain socket.

Run it as `python -m bench.transport`.
"""

import contextlib
import importlib.util
import multiprocessing
import select
import socket
import statistics
import tempfile
import time
from multiprocessing import reduction

import numpy as np
import torch

from streamflow.partitions.worker.memory import settle_memory
from streamflow.transport.arena import create_arena, map_arena
from streamflow.transport.link import RETRY_SECONDS, Link
from streamflow.transport.mooncake import Mirrors
from streamflow.transport.packets import Address
from streamflow.transport.serializer import Payload, Serializer

from .harness import HEADER, interleave, row

LARGE = 16 << 20
TENSORS = 48
IN_FLIGHT = 3
ROUND_TRIPS = 1000
RUNS = 7
LOOPBACK = "127.0.0.1"
KINDS = ["shared memory", "nng over TCP"]
if importlib.util.find_spec("mooncake"):
    KINDS.append("Mooncake over TCP")


class End:
    """A link that is set up as a worker's is."""

    def __init__(self, kind, name, peer, folder, arenas, pipe):
        local = kind == "shared memory"
        self._serializer = Serializer(
            name, {each: map_arena(arenas[each]) for each in (arenas if local else [name])}
        )
        mirrors = (
            Mirrors(LOOPBACK, self._serializer.arenas[name], [peer]) if "Mooncake" in kind else None
        )
        address = Address(0, "" if local else name, f"ipc://{folder}/{name}{KINDS.index(kind)}")
        self.link = Link(self._serializer, b"secret", address, LOOPBACK, mirrors)
        self._peer = peer
        pipe.send(self.link.address)
        self.link.set_peers({peer: pipe.recv()}, monitor="")

    def send(self, message):
        self._serializer.post(self._peer, Payload(message))
        self.link.flush()

    def receive(self):
        while not (messages := list(self.link.receive())):
            select.select([self.link], [], [], None if self.link.flush() else RETRY_SECONDS)
        return messages


def far_side(folder, pipe, port):
    settle_memory()
    arenas = {name: reduction.recv_handle(pipe) for name in ("near", "far")}
    ends = {kind: End(kind, "far", "near", folder, arenas, pipe) for kind in KINDS}
    plain = socket.create_connection((LOOPBACK, port))
    buffer = memoryview(bytearray(LARGE))
    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while True:
        kind, size, count = pipe.recv()
        while count and kind in ends:
            for _ in ends[kind].receive():
                ends[kind].send([])
                count -= 1
        for _ in range(count):
            plain.recv_into(buffer, size, socket.MSG_WAITALL)
            plain.send(b".")


def main():
    spawn = multiprocessing.get_context("spawn")
    pipe, far_pipe = spawn.Pipe()
    settle_memory()
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        server_socket = stack.enter_context(socket.create_server((LOOPBACK, 0)))
        port = server_socket.getsockname()[1]
        far = spawn.Process(target=far_side, args=(folder, far_pipe, port))
        far.start()
        stack.callback(far.kill)
        arenas = {name: create_arena() for name in ("near", "far")}
        for descriptor in arenas.values():
            reduction.send_handle(pipe, descriptor, far.pid)
        ends = {kind: End(kind, "near", "far", folder, arenas, pipe) for kind in KINDS}
        plain = stack.enter_context(server_socket.accept()[0])
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # More than the caches hold, so that nobody copies from one.
        sources = [torch.randint(256, (LARGE,), dtype=torch.uint8) for _ in range(4)]
        targets = [np.ones(LARGE, np.uint8) for _ in sources]

        def seconds_each(kind, size, count, in_flight):
            """A tensor counts once the other process has it, and has said so."""
            if kind != "memory copy":
                pipe.send((kind, size, count))
            started = time.perf_counter()
            sent = 0
            answered = 0
            while answered < count:
                tensor = sources[sent % len(sources)][:size]
                if kind == "memory copy":
                    targets[sent % len(targets)][:size] = tensor.numpy()
                    sent = answered = sent + 1
                elif sent < count and sent - answered < in_flight:
                    ends[kind].send([tensor]) if kind in ends else plain.sendall(tensor.numpy())
                    sent += 1
                else:
                    answered += len(ends[kind].receive() if kind in ends else plain.recv(count))
            return (time.perf_counter() - started) / count

        def measure(kind):
            return lambda case: seconds_each(kind, *case)

        contenders = {kind: measure(kind) for kind in (*KINDS, "memory copy", "plain socket")}
        interleave(contenders, [(LARGE, 2 * IN_FLIGHT, IN_FLIGHT)])
        speeds = {
            kind: [LARGE / seconds / 1e9 for seconds in times]
            for kind, times in interleave(contenders, [(LARGE, TENSORS, IN_FLIGHT)] * RUNS).items()
        }
        print(HEADER)
        for kind in KINDS:
            peer = "memory copy" if kind == "shared memory" else "plain socket"
            row(f"{kind}, GB/s of 16 MB tensors", speeds[kind], peer, speeds[peer])
        print("\n| Round trip, microseconds | 64 bytes | 64 KB | 16 MB |\n|---|---|---|---|")
        cases = [(64, ROUND_TRIPS, 1), (64 << 10, ROUND_TRIPS, 1), (LARGE, 16, 1)]
        for kind, times in interleave(contenders, cases * 3).items():
            print(
                f"| {kind} |", *(f"{statistics.median(times[n::3]) * 1e6:.0f} |" for n in range(3))
            )


if __name__ == "__main__":
    main()
