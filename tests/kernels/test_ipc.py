"""The device arena: its calls against cupy's signatures, and its protocol against a model of CUDA's
ordering.
"""

import contextlib
import inspect
import multiprocessing
import random
import re
import sys
from unittest import mock

import numpy as np
import pytest
import torch

from streamflow.engines import KVContext
from streamflow.engines.device.streams import CudaStream
from streamflow.transport import device_arena
from streamflow.transport.device_arena import DeviceArena
from streamflow.transport.serializer import Payload, Serializer
from tests.gpu.cuda_runtime import Runtime, SharedRuntime
from tests.gpu.interpreter import DEVICE
from tests.gpu.races import Race
from tests.gpu.stand_in import StandIn

CPU = torch.device("cpu")


def test_the_model_has_every_call_that_we_make_with_the_signature_that_cupy_gives_it():
    from cupy.cuda import runtime as cupy_runtime

    used = set(re.findall(r"self\._cuda\.(\w+)", inspect.getsource(device_arena)))
    assert used == {name for name in vars(Runtime) if not name.startswith("_")}
    for name in used:
        ours = getattr(Runtime, name)
        theirs = getattr(cupy_runtime, name)
        if callable(ours):  # Cython keeps the signature only in the docstring
            parameters = re.match(r"\w+\((.*?)\)", theirs.__doc__)[1].split(", ")
            required = [parameter.split()[-1] for parameter in parameters if "=" not in parameter]
            assert list(inspect.signature(ours).parameters)[1:] == required
        else:
            assert ours == theirs


class Worker:
    def __init__(self, name, arenas):
        self.transfer_stream = CudaStream(CPU)
        self.stream = CudaStream(CPU)
        self.serializer = Serializer(name, arenas)
        self.serializer.device_arena = DeviceArena(self.transfer_stream, size=4096)

    def send(self, peer, make):
        self.stream.enter()
        self.serializer.post(peer.serializer.name, Payload(make()))

    def take_from(self, peer):
        frame = peer.serializer.take_frames().get(self.serializer.name)
        values = (
            [each.value for each in self.serializer.decode(peer.serializer.name, frame)]
            if frame
            else []
        )
        self.stream.enter()
        self.stream.receive(values, self.transfer_stream)
        return values


@pytest.fixture
def runtime(stand_in, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy.cuda.runtime", runtime := Runtime(stand_in))
    return runtime


def acquainted():
    arenas = {name: np.zeros(1 << 16, np.uint8) for name in "ab"}
    a = Worker("a", arenas)
    b = Worker("b", arenas)
    a.serializer.offer_device_arena("b")
    b.serializer.offer_device_arena("a")
    for reader, writer in ((b, a), (a, b), (b, a)):
        reader.take_from(writer)
    return a, b


def exchange(a, b):
    rng = random.Random(0)
    for turn in range(60):
        writer, reader = rng.sample((a, b), 2)
        sizes = [rng.choice([1, 7, 300]) for _ in range(rng.randint(1, 3))]
        for size in sizes:
            writer.send(
                reader,
                lambda size=size, turn=turn: torch.full((2, size), turn).to(torch.bfloat16).T,
            )
        for size, tensor in zip(sizes, reader.take_from(writer), strict=True):
            assert torch.equal(tensor, torch.full((size, 2), turn, dtype=torch.bfloat16))
        writer.take_from(reader)


def test_tensors_never_visit_the_host_and_slots_return(stand_in, runtime):
    a, b = acquainted()
    stand_in.detect_races()
    with mock.patch.object(torch.Tensor, "cpu", side_effect=AssertionError):
        exchange(a, b)
        a.send(b, lambda: KVContext.from_tensor(torch.ones(2, 5, 2, 1, 4), keys=[1, 2]))
        (context,) = b.take_from(a)
    assert (float(context.to_tensor().sum()), context.keys, a.serializer.slots_held) == (
        80,
        [1, 2],
        1,
    )
    a.take_from(b)
    assert (a.serializer.slots_held, b.serializer.slots_held, stand_in.stalls) == (0, 0, 0)


@pytest.mark.parametrize(
    "caller", ["read", "_handle_notice"], ids=["before reading", "before reusing"]
)
def test_a_missing_wait_is_a_race(stand_in, runtime, monkeypatch, caller):
    a, b = acquainted()
    stand_in.detect_races()
    wait = DeviceArena.wait_for
    monkeypatch.setattr(
        DeviceArena,
        "wait_for",
        lambda *given: sys._getframe(1).f_code.co_name == caller or wait(*given),
    )
    with pytest.raises(Race):
        exchange(a, b)


def test_the_host_takes_what_does_not_fit_and_a_failed_message_frees_its_slots(runtime):
    a, b = acquainted()
    for size in (0, 800, 800, 2000):
        a.send(b, lambda size=size: torch.arange(size, dtype=torch.float32))
    with pytest.raises(TypeError):
        a.send(b, lambda: [torch.ones(3), object()])
    assert (len(a.serializer.device_arena.slots), len(a.serializer.slots)) == (1, 1)
    assert [tensor.tolist() for tensor in b.take_from(a)] == [
        list(range(size)) for size in (0, 800, 800, 2000)
    ]


def test_devices_that_cannot_reach_each_other_use_the_host(runtime, caplog):
    runtime.ipcOpenMemHandle = mock.Mock(side_effect=RuntimeError("cudaErrorPeerAccessUnsupported"))
    a, b = acquainted()
    exchange(a, b)
    assert a.serializer.device_tensors_sent == 0
    assert "cudaErrorPeerAccessUnsupported" in caplog.text


def echo(name, device, pipe):
    """Each end doubles what it gets and sends it back, behind enough other work to expose a missing
    wait.
    """
    with contextlib.ExitStack() as stack:
        if device.type == "cpu":
            sys.modules["cupy.cuda.runtime"] = SharedRuntime(stack.enter_context(StandIn()))
        peer = "b" if name == "a" else "a"
        serializer = Serializer(name, {name: np.zeros(64, np.uint8)})
        transfer_stream = CudaStream(device)
        stream = CudaStream(device)
        serializer.device_arena = DeviceArena(transfer_stream, 4 << 20)

        def swap():
            pipe.send(serializer.take_frames()[peer])
            return [[each.value] for each in serializer.decode(peer, pipe.recv())]

        serializer.offer_device_arena([peer])
        swap(), swap()
        stream.enter()
        value = torch.arange(1 << 18, device=device)
        for _ in range(20):
            for _ in range(20):
                value = value.flip(0)
            serializer.post(peer, Payload(value * 2))
            ((value,),) = swap()
            stream.enter()
            stream.receive(value, transfer_stream)
        right = torch.equal(value.cpu(), torch.arange(1 << 18) << 20)
        swap()  # neither may exit while the other reads its memory
        sys.exit(
            0 if right and (serializer.device_tensors_sent, serializer.slots_held) == (20, 0) else 1
        )


@pytest.mark.on_gpu
def test_between_two_processes():
    spawn = multiprocessing.get_context("spawn")
    ends = zip("ab", spawn.Pipe(), strict=True)
    processes = [
        spawn.Process(target=echo, args=(name, DEVICE, pipe), daemon=True) for name, pipe in ends
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    assert [process.exitcode for process in processes] == [0, 0]
