"""What a worker's heartbeat says, from which the front tells a slow worker from a hung one."""

import time

from ...kernels import compilation
from ...transport.link import HEARTBEAT_SECONDS, LinkHealth
from ..protocol import PartitionStats, WorkerStatus

_ASLEEP_BELOW = 0.02  # of a core


class StatusBoard:
    """The main thread records its progress here, and the heartbeat's thread reads it."""

    def __init__(self) -> None:
        self.links: dict[str, LinkHealth] = {}
        self.partitions: dict[str, PartitionStats] = {}
        now = time.monotonic()
        self._progress = (now, now)
        self._awake_at = now
        self._cpu_reading = (now, time.process_time())

    def record_turn(self, device_busy_since: float) -> None:
        """The worker's loop has come round. The device's oldest work began at that time."""
        # One assignment, so that the other thread sees both or neither.
        self._progress = (time.monotonic(), device_busy_since)

    def read(self) -> WorkerStatus:
        now = time.monotonic()
        self._check_cpu_use(now)
        turned_at, device_busy_since = self._progress
        compiling = compilation.last_began > turned_at
        # While it compiles, the main thread does not poll the device, so what it saw is stale.
        progressed_at = compilation.last_began if compiling else min(turned_at, device_busy_since)
        return WorkerStatus(
            stuck_seconds=now - progressed_at,
            asleep_seconds=now - max(turned_at, self._awake_at),
            compiling=compiling,
            links=self.links,
            partitions=self.partitions,
        )

    def _check_cpu_use(self, now: float) -> None:
        read_at, cpu_before = self._cpu_reading
        if now - read_at < HEARTBEAT_SECONDS / 2:
            return
        cpu = time.process_time()
        if cpu - cpu_before > _ASLEEP_BELOW * (now - read_at):
            self._awake_at = now
        self._cpu_reading = (now, cpu)
