import gc

import pytest
import torch

from streamflow.partitions.host import FRONT, Host
from streamflow.transport.postbox import Postbox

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
        gc.collect()  # an earlier test's graphs, if destroyed later, would free the workspace of a reused stream
    else:
        request.getfixturevalue("simulator")
    return "cuda:0"


@pytest.fixture
def guarded_ops(gpu, monkeypatch):
    """An op that waits for the device fails its request. The thread that runs it is the one that launches steps."""
    resume, post, modes = Host._resume, Postbox.post, ["default"]

    def in_mode(mode, function, *arguments):
        modes.append(mode)
        torch.cuda.set_sync_debug_mode(mode)
        try:
            function(*arguments)
        finally:
            modes.pop()
            torch.cuda.set_sync_debug_mode(modes[-1])

    def post_by_the_host(postbox, peer, message):
        """These tests' workers have no CUDA IPC between them."""
        in_mode(modes[-1] if peer == FRONT else "default", post, postbox, peer, message)

    monkeypatch.setattr(Host, "_resume", lambda *arguments: in_mode("error", resume, *arguments))
    monkeypatch.setattr(Postbox, "post", post_by_the_host)
