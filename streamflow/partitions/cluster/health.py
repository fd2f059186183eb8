"""Tells from heartbeats whether a worker has hung, or has lost touch with another process."""

from ...topology.resolved import Worker
from ...transport.link import LinkHealth
from ..protocol import WorkerStatus

MAX_SILENCE_SECONDS = 5
# Longer, so that a peer which is simply dead is reported as that, by the front.
MAX_SILENCE_BETWEEN_WORKERS_SECONDS = 7
# Loading and compiling run native code that can keep the GIL from the heartbeat's thread.
MAX_SILENCE_WHILE_LOADING_SECONDS = 120

_MAX_ASLEEP_SECONDS = 5
_MAX_STEP_SECONDS = {"cpu": 600, "cuda": 30}
_MAX_COMPILE_SECONDS = 1800  # FlashInfer's first build takes many minutes on a few cores


def is_hung(worker: Worker, status: WorkerStatus) -> bool:
    device_type, _, _ = worker.device.partition(":")
    limit = worker.step_seconds or _MAX_STEP_SECONDS[device_type]
    if status.compiling:
        return status.stuck_seconds > max(limit, _MAX_COMPILE_SECONDS)
    if status.stuck_seconds > limit:
        return True
    # A GPU's worker sleeps while the device works, and one with a limit is trusted that long.
    must_compute = device_type == "cpu" and not worker.step_seconds
    return must_compute and status.asleep_seconds > _MAX_ASLEEP_SECONDS


def link_failure(link: LinkHealth, other_end: str, max_silence: float) -> str | None:
    """What has gone wrong, in words that follow the worker's name."""
    if link.fault:
        return f"lost its link to {other_end}: {link.fault}"
    if link.silence > max_silence:
        return f"stopped answering {other_end}: it is frozen, or its link is cut"
    return None
