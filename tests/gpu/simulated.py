"""Qwen3-Omni, for a topology whose CPU workers should act as if each had a GPU."""

import os
import sys

from streamflow.engines.resident import ResidentBatch
from streamflow.kernels import choice
from streamflow.topology import Topology
from streamflow.transport.device_arena import DeviceArena
from streamflow_models.qwen3_omni import MODEL

from .cuda_runtime import SharedRuntime
from .stand_in import StandIn

__all__ = ["MODEL"]

Topology.ipc_workers = property(lambda topology: list(topology.workers))


def plant_faults(worker):
    kernels = choice.triton_kernels()
    read = DeviceArena.read
    if worker == "code2wav":
        kernels.snake = lambda x, frequency, gain: x
        kernels.attend = lambda *arguments, **options: 1 / 0
    if worker == "talker":
        DeviceArena.read = lambda *arguments: _halved(read(*arguments))
    if worker == "thinker":
        ResidentBatch.gather = _ids_lost_in_flight(ResidentBatch.gather)


def _ids_lost_in_flight(gather):
    def faulty(batch, slots):
        inputs = gather(batch, slots)
        if batch.has_step_in_flight:
            inputs.rows["ids"].fill_(1)
        return inputs

    return faulty


def _halved(tensor):
    return tensor / 2 if tensor.is_floating_point() else tensor


if "partitions.worker.main import main" in " ".join(sys.orig_argv):
    gpu = StandIn().__enter__()
    sys.modules["cupy.cuda.runtime"] = SharedRuntime(gpu)
    if os.environ.get("PLANT_FAULTS"):
        plant_faults(sys.argv[2])
