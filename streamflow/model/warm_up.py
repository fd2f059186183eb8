"""Runs nodes' warm-up jobs, so that no request pays for a first use.

On a GPU there are two passes. `profile` learns how much memory the graphs will need, the KV caches are then given their
final size, and `capture` makes the graphs. So no graph ever has to be destroyed because a cache has moved.
"""

import functools
from collections.abc import Callable, Mapping

from ..engines import Job
from ..engines.lanes import Lane
from .component import Component

Peaks = dict[tuple[str, int], int]
"""By node and position among its warm-up jobs: the memory that the job's largest graph needs while it runs."""


def warm_up(components: Mapping[str, Component]) -> None:
    """Both passes, for caches that stay as they are."""
    capture(components, profile(components))


def profile(components: Mapping[str, Component], report: Callable[[str], None] = lambda doing: None) -> Peaks:
    """Runs each job once, eagerly. One that is to be captured is run at its largest size, and has a peak."""
    peaks: Peaks = {}
    for node, component in components.items():
        report(f"warming {node}")
        lane = component._built_from._lane
        with lane.visit():
            for position, job in enumerate(component.warm_up()):
                peak = lane.peak_memory(functools.partial(_rehearse, node, job, profiling=True))
                if job.engine.runner.captures:
                    peaks[node, position] = peak
    return peaks


def pool_bytes(components: Mapping[str, Component], peaks: Peaks) -> dict[Lane, int]:
    """The graphs of a lane never run at the same time, so they share a pool that is as large as the largest needs."""
    pools: dict[Lane, int] = {}
    for (node, _), peak in peaks.items():
        lane = components[node]._built_from._lane
        pools[lane] = max(pools.get(lane, 0), peak)
    return pools


def capture(components: Mapping[str, Component], peaks: Peaks) -> None:
    """The largest first. A small graph fits in the blocks that a large one left in the pool, but not the reverse."""
    jobs: dict[tuple[str, int], Job] = {}
    for node in dict.fromkeys(node for node, _ in peaks):
        with components[node]._built_from._lane.visit():
            jobs |= {(node, position): job for position, job in enumerate(components[node].warm_up())}
    for node, position in sorted(peaks, key=peaks.__getitem__, reverse=True):
        _rehearse(node, jobs.pop((node, position)), profiling=False)
    for component in components.values():
        for engine in component._built_from._engines:
            engine.runner.replays = engine.runner.eager_steps = 0


def _rehearse(node: str, job: Job, profiling: bool) -> None:
    runner = job.engine.runner
    runner.rehearsing, runner.profiling = True, profiling
    try:
        job.run_alone()
    except Exception as error:
        if not runner.lane.asynchronous:
            raise
        raise RuntimeError(
            f"{node} failed to warm up. `streamflow verify` finds a fast path at fault. {error!r}"
        ) from error
    finally:
        runner.rehearsing = runner.profiling = False
