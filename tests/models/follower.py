"""One process that is rank 1 to many tests in turn, since starting one takes longer than most of
them.
"""

import contextlib
import multiprocessing
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from streamflow.engines.device import streams
from streamflow.partitions.protocol import CallOnRanks
from streamflow.partitions.worker import loading
from streamflow.topology import Topology
from tests.gpu.stand_in import StandIn


class Follower:
    def __init__(self):
        spawn = multiprocessing.get_context("spawn")
        self._pipe, far_end = spawn.Pipe()
        self._process = spawn.Process(target=_follow, args=(far_end,), daemon=True)
        self._process.start()
        self._folder = tempfile.TemporaryDirectory()

    def join(self, topology, worker):
        """The worker's tp_groups, or None if it has one rank."""
        if len(ranks := topology.ranks_of(worker)) == 1:
            return None
        place = Path(tempfile.mkdtemp(dir=self._folder.name)) / "store"
        self._pipe.send(
            ["load", topology.to_json(), ranks[1], place, loading.open_stream is streams.CudaStream]
        )
        return loading.create_tp_groups(
            topology, worker, place, lambda ranks, order: self._pipe.send(order)
        )

    def leave(self):
        """The bytes of weights that it had loaded, and how many steps it had replayed."""
        self._pipe.send(["leave"])
        assert self._pipe.poll(60)
        if dist.is_initialized():
            dist.destroy_process_group()
        return self._pipe.recv()

    def close(self):
        self._process.kill()
        self._folder.cleanup()


@torch.inference_mode()
def _follow(pipe):
    torch.set_num_threads(1)
    stack = contextlib.ExitStack()
    nodes = {}
    while True:
        match pipe.recv():
            case ["load", fields, name, place, as_on_a_gpu]:
                topology = Topology.from_json(fields)
                stack.enter_context(StandIn(seed=1) if as_on_a_gpu else contextlib.nullcontext())
                tp_groups = loading.create_tp_groups(topology, name, place, None)
                stack.callback(dist.destroy_process_group)
                folders = {
                    each: topology.fetch(each, weights=True) for each in topology.checkpoints
                }
                nodes = loading.load_nodes(topology, name, folders, lambda doing: None, tp_groups)
            case CallOnRanks(group, method, arguments, tensors):
                tp_groups[group].repeat_call(method, arguments.value, tensors)
            case ["leave"]:
                setups = [node.setup for node in nodes.values()]
                nodes = {}
                replays = sum(
                    engine.runner.replays for setup in setups for engine in setup._engines
                )
                pipe.send((sum(setup.bytes_taken for setup in setups), replays))
                stack.close()
