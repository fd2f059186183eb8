"""Chooses which contexts to extend in the next step, and who gives up pages for them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .base import Engine, Job, Unplaceable
from .kv_cache import KVCache, Lineage
from .sampling import Sampling


@dataclass(eq=False)
class Extension(Job):
    """A job that adds `count` rows to a context. `AutoregressiveEngine.extend` explains the fields."""

    engine: Engine[Any]
    lineage: Lineage
    start: int
    count: int
    rows: Mapping[str, Any]
    once: Mapping[str, Any]
    keys: Sequence[Any] | None
    causal: bool
    keep: bool
    cross: Lineage | None
    cross_length: int
    sampling: Sequence[Sampling]
    row_outputs: list[dict[str, Any]] = field(default_factory=list)
    next_rows: int = 0
    """How many of the rows the coming step takes."""

    @property
    def done(self) -> int:
        return self.lineage.length - self.start

    @property
    def needs(self) -> list[tuple[Lineage, int]]:
        """Each lineage that must be resident, and the length that it needs room for."""
        own = (self.lineage, self.start + self.count)
        return [own] if self.cross is None else [own, (self.cross, self.cross.length)]


@dataclass(frozen=True)
class Scheduler:
    """Serves urgent requests and then the others, in order of arrival. The first can always get pages: no deadlock."""

    cache: KVCache
    max_batch: int
    prefill_tokens: int

    def choose(self, waiting: Sequence[Extension], most: int) -> list[Extension]:
        self.cache.collect()
        batch: list[Extension] = []
        budget = self.prefill_tokens
        most = min(self.max_batch, most)
        if len(urgent := [job for job in waiting if job.urgent]) > most:
            waiting = sorted(urgent, key=lambda job: (job.due, job.rank))[:most]
        for job in sorted(waiting, key=lambda job: (not job.urgent, job.rank)):
            if len(batch) == most:
                break
            # Single rows are outside the budget, so a long prompt never holds up decoding.
            if job.count > 1 and not budget:
                continue
            if job.keys is not None and job.count > 1:
                # The last row is always computed, since its output is what the job is for.
                self.cache.reuse_prefix(job.lineage, job.keys[job.done : -1])
            remaining = job.start + job.count - job.lineage.length
            if not job.causal and budget < min(remaining, self.prefill_tokens):
                budget = 0  # an unsplittable block waits for a step to itself, and younger prompts wait behind it
                continue
            try:
                if not self._make_room(job, batch):
                    break
            except torch.OutOfMemoryError as error:  # moving a context to or from the host takes memory too
                raise Unplaceable(job) from error
            job.next_rows = min(remaining, max(budget, 1)) if job.causal else remaining
            if job.count > 1:
                budget = max(budget - job.next_rows, 0)
            batch.append(job)
        return batch

    def _make_room(self, job: Extension, batch: list[Extension]) -> bool:
        cache, job.lineage.rank = self.cache, job.rank
        if job.cross is None and cache.has_room(job.lineage, job.start + job.count):
            return True

        def shortfall() -> int:
            return sum(cache.pages_needed(lineage, length) for lineage, length in job.needs) - cache.table.available

        for lineage, _ in job.needs:
            lineage.rank = job.rank
        if shortfall() > 0:
            # Youngest first. An older request that is not in the batch is stalled, so its turn comes after them.
            running = {lineage for other in (job, *batch) for lineage, _ in other.needs}
            victims = sorted(set(cache.resident) - running, key=lambda lineage: lineage.rank)
            if not batch:  # as a last resort its own: restored, they share no page and so need no spare to copy to
                victims[:0] = running.intersection(cache.resident)
            elif sum(len(lineage.pages) for lineage in victims) < shortfall():
                return False
            while victims and shortfall() > 0:
                cache.preempt(victims.pop())
            if shortfall() > 0:
                return False
        for lineage, length in job.needs:
            cache.reserve(lineage, length)
        return True
