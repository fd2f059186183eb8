"""Keeps a CPU worker's threads within the cores that other programs leave it.

OpenMP threads spin at every barrier. If one of them shares its core, all the others wait out each
of its time slices, and a step takes several times as long as it would with one thread fewer.
"""

import os
import time
from pathlib import Path
from typing import NamedTuple

import torch

_PROC_STAT = Path("/proc/stat")
_SAMPLE_SECONDS = 0.12
# A core counts as taken once other programs use this much of it. A busy program that shares a core
# with one of our threads gets half.
_SHARED_ABOVE = 0.4


class Usage(NamedTuple):
    """Running totals, in seconds."""

    wall: float
    own: float
    everyone: float
    """All use of the cores that this process may run on, with the time that a hypervisor stole."""


def read_usage() -> Usage:
    names = {f"cpu{number}" for number in os.sched_getaffinity(0)}
    ticks = 0
    for name, *fields in map(str.split, _PROC_STAT.read_text().splitlines()):
        if name in names:
            user, nice, system, _, _, interrupts, soft_interrupts, stolen = map(int, fields[:8])
            ticks += user + nice + system + interrupts + soft_interrupts + stolen
    return Usage(time.monotonic(), time.process_time(), ticks / os.sysconf("SC_CLK_TCK"))


class ThreadGovernor:
    """Owns torch's thread count, and keeps it to the cores that other programs leave free."""

    def __init__(self, max_threads: int, cores: int, usage: Usage) -> None:
        self.threads = max_threads
        self._max_threads = max_threads
        self._cores = cores
        self._last = usage
        self._last_others_cores = 0.0

    @classmethod
    def for_this_process(cls) -> "ThreadGovernor | None":
        """None if there is nothing to give up, or the system does not tell what others use."""
        if torch.get_num_threads() == 1 or not _PROC_STAT.exists():
            return None
        return cls(torch.get_num_threads(), len(os.sched_getaffinity(0)), read_usage())

    def adjust(self) -> None:
        """Samples the usage if that is due, and sets the thread count. Call it between steps."""
        if time.monotonic() - self._last.wall >= _SAMPLE_SECONDS:
            self.record_usage(read_usage())
            if self.threads != torch.get_num_threads():
                torch.set_num_threads(self.threads)

    def record_usage(self, usage: Usage) -> None:
        last = self._last
        self._last = usage
        others_seconds = usage.everyone - last.everyone - (usage.own - last.own)
        others_cores = others_seconds / (usage.wall - last.wall)
        # Two samples in a row, since the front's own bursts are over before a change could help.
        taken_cores = min(others_cores, self._last_others_cores)
        self._last_others_cores = others_cores
        free_cores = int(self._cores - taken_cores + _SHARED_ABOVE)
        self.threads = min(max(free_cores, 1), self._max_threads)
