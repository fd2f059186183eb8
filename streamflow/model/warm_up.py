"""Runs nodes' warm-up jobs, so that no request pays for a first use.

On a GPU there are two passes. `profile` learns how much memory the graphs will need, the KV caches
are then given their final size, and `capture` makes the graphs. So no graph ever has to be
destroyed because a cache has moved.
"""

import functools
from collections.abc import Callable, Mapping

from ..engines import Job
from ..engines.device.streams import DeviceStream
from .loaded import LoadedNode

Peaks = dict[tuple[str, int], int]
"""The peak memory of each warm-up job's largest graph, by node and by the job's position."""


def warm_up(nodes: Mapping[str, LoadedNode]) -> None:
    """Runs both passes, for caches that keep their size."""
    capture(nodes, profile(nodes))


def profile(
    nodes: Mapping[str, LoadedNode], report: Callable[[str], None] = lambda doing: None
) -> Peaks:
    """Runs each job once, eagerly.

    A job that will be captured is run at its largest size, and its peak is returned.
    """
    peaks: Peaks = {}
    for node, loaded in nodes.items():
        report(f"warming {node}")
        stream = loaded.stream
        with stream.visit():
            for position, job in enumerate(loaded.component.warm_up()):
                peak = stream.peak_memory(functools.partial(_run_job, node, job, profiling=True))
                if job.engine.runner.captures:
                    peaks[node, position] = peak
    return peaks


def pool_bytes(nodes: Mapping[str, LoadedNode], peaks: Peaks) -> dict[DeviceStream, int]:
    """The size of each stream's memory pool.

    A stream's graphs never run at the same time, so their pool need only fit the largest.
    """
    pools: dict[DeviceStream, int] = {}
    for (node, _), peak in peaks.items():
        stream = nodes[node].stream
        pools[stream] = max(pools.get(stream, 0), peak)
    return pools


def capture(nodes: Mapping[str, LoadedNode], peaks: Peaks) -> None:
    """Captures the graphs, largest first.

    A small graph fits in the blocks that a large one left in the pool, but not the reverse.
    """
    jobs: dict[tuple[str, int], Job] = {}
    for node in dict.fromkeys(node for node, _ in peaks):
        with nodes[node].stream.visit():
            jobs |= _jobs_of(node, nodes[node])
    for node, position in sorted(peaks, key=peaks.__getitem__, reverse=True):
        _run_job(node, jobs.pop((node, position)), profiling=False)
    for loaded in nodes.values():
        for engine in loaded.engines:
            engine.runner.reset_counts()


def _jobs_of(node: str, loaded: LoadedNode) -> dict[tuple[str, int], Job]:
    return {(node, position): job for position, job in enumerate(loaded.component.warm_up())}


def _run_job(node: str, job: Job, profiling: bool) -> None:
    runner = job.engine.runner
    runner.warming_up = True
    runner.profiling = profiling
    try:
        job.run_alone()
    except Exception as error:
        if not runner.stream.asynchronous:
            raise
        raise RuntimeError(
            f"{node} failed to warm up. `streamflow verify` finds a fast path at fault. {error!r}"
        ) from error
    finally:
        runner.warming_up = False
        runner.profiling = False
