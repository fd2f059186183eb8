"""What a worker's pulse says, from which the server tells a slow worker from a hung one."""

import time
from typing import Any

from ..kernels import compilation
from ..transport.link import PULSE_SECONDS

_ASLEEP_BELOW = 0.02  # of a core


class Vitals:
    """The main thread notes its progress here, and the pulse's thread reads it."""

    def __init__(self) -> None:
        self.notes: dict[str, Any] = {"links": {}, "gauges": {}}
        now = time.monotonic()
        self._progress = now, now
        self._awake = now
        self._cpu_reading = now, time.process_time()

    def note_turn(self, device_busy_since: float) -> None:
        """The worker's loop has come round. The oldest work on the device has been running since that time."""
        self._progress = time.monotonic(), device_busy_since  # in one assignment, for the other thread

    def __call__(self) -> dict[str, Any]:
        now = time.monotonic()
        self._note_if_awake(now)
        turned, device_busy_since = self._progress
        compiling = compilation.last_began > turned
        # While it compiles, the main thread does not look at the device, so what it last saw there is stale.
        progressed = compilation.last_began if compiling else min(turned, device_busy_since)
        return self.notes | {
            "stuck": now - progressed,
            "compiling": compiling,
            "asleep": now - max(turned, self._awake),
        }

    def _note_if_awake(self, now: float) -> None:
        read_at, cpu_before = self._cpu_reading
        if now - read_at < PULSE_SECONDS / 2:
            return
        cpu = time.process_time()
        if cpu - cpu_before > _ASLEEP_BELOW * (now - read_at):
            self._awake = now
        self._cpu_reading = now, cpu
