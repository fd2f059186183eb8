import gc

import pytest
import torch

from streamflow.partitions.protocol import FRONT
from streamflow.partitions.worker.executor import Executor
from streamflow.transport.serializer import Serializer

from .interpreter import DEVICE
from .simulator import SimulatedGpu


@pytest.fixture
def simulator():
    with SimulatedGpu() as gpu:
        yield gpu


@pytest.fixture
def gpu(request):
    """The name of a GPU: a real one if there is one, else the simulated one."""
    if DEVICE.type == "cuda":
        # An earlier test's graphs, if destroyed later, would free the workspace of a reused stream.
        gc.collect()
    else:
        request.getfixturevalue("simulator")
    return "cuda:0"


@pytest.fixture
def guarded_ops(gpu, monkeypatch):
    """An op that waits for the device fails its request.

    The thread that runs it is the one that launches steps.
    """
    resume = Executor._resume
    post = Serializer.post
    modes = ["default"]

    def in_mode(mode, function, *arguments):
        modes.append(mode)
        torch.cuda.set_sync_debug_mode(mode)
        try:
            function(*arguments)
        finally:
            modes.pop()
            torch.cuda.set_sync_debug_mode(modes[-1])

    def post_by_the_host(serializer, peer, message):
        """These tests' workers have no CUDA IPC between them."""
        in_mode(modes[-1] if peer == FRONT else "default", post, serializer, peer, message)

    monkeypatch.setattr(
        Executor, "_resume", lambda *arguments: in_mode("error", resume, *arguments)
    )
    monkeypatch.setattr(Serializer, "post", post_by_the_host)
