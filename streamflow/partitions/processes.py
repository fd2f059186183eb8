"""Starting and ending worker processes."""

import math
import os
import socket
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import torch

from ..topology import Topology

_GRACE_SECONDS = 2


def usable_cores() -> int:
    """Physical cores, within this process's affinity mask and its container's quota."""
    limits = [torch.get_num_threads()]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    quota_file = Path("/sys/fs/cgroup/cpu.max")
    if quota_file.exists() and (quota := quota_file.read_text().split())[0] != "max":
        limits.append(math.ceil(int(quota[0]) / int(quota[1])))
    return min(limits)


def thread_counts(topology: Topology, cores: int) -> dict[str, int]:
    """Workers on the CPU share the cores that are left by those with a `threads` key. Others need only one."""
    workers = topology.workers
    sharing = [name for name, worker in workers.items() if worker.device == "cpu" and not worker.threads]
    left = cores - sum(worker.threads or 1 for name, worker in workers.items() if name not in sharing)
    return {
        name: max(left // len(sharing), 1) if name in sharing else worker.threads or 1
        for name, worker in workers.items()
    }


class WorkerProcess:
    """Each end of `lifeline` turns readable when the other's process is gone, however it went."""

    def __init__(self, name: str, manifest: Path, arenas: Iterable[int], threads: int) -> None:
        self.state = "starting"
        self.lifeline, far_end = socket.socketpair()
        environment = os.environ | {
            "OMP_NUM_THREADS": str(threads),
            "MKL_NUM_THREADS": str(threads),
            "OPENBLAS_NUM_THREADS": "1",
            "TOKENIZERS_PARALLELISM": "false",
            "PYTHONPATH": os.pathsep.join(path or os.getcwd() for path in sys.path),
        }
        with far_end:
            # A new program, not a fork: nng cannot survive one. A new session, so that Ctrl-C reaches only us.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "streamflow.partitions.worker", manifest, name, str(far_end.fileno())],
                stdin=subprocess.DEVNULL,
                env=environment,
                pass_fds=(*arenas, far_end.fileno()),
                start_new_session=True,
            )

    def stop(self) -> None:
        """A worker holds nothing that must be saved."""
        self.process.kill()
        self.process.wait()
        self.lifeline.close()

    def cause_of_death(self) -> str:
        try:
            status = self.process.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            return "stopped answering"
        return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
