"""Chooses which contexts to extend in the next step, and who gives up pages for them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .base import Engine, Job, SchedulingError
from .kv.cache import KVCache, KVSequence
from .prefill import PrefillBudget, Prompt
from .sampling import Sampling


@dataclass(eq=False)
class ExtendJob(Job):
    """A job that adds `count` rows to a context.

    `AutoregressiveEngine.extend` explains the fields.
    """

    engine: Engine[Any]
    sequence: KVSequence
    start: int
    count: int
    rows: Mapping[str, Any]
    once: Mapping[str, Any]
    keys: Sequence[Any] | None
    causal: bool
    keep: bool
    cross: KVSequence | None
    cross_length: int
    sampling: Sequence[Sampling]
    row_outputs: list[dict[str, Any]] = field(default_factory=list)
    next_rows: int = 0
    """How many of the rows the coming step takes."""

    @property
    def done(self) -> int:
        return self.sequence.length - self.start

    @property
    def as_prompt(self) -> Prompt:
        return Prompt(self.count - self.done, self.sequence.length, self.causal)

    @property
    def needs(self) -> list[tuple[KVSequence, int]]:
        """Each sequence that must be resident, and the length that it needs room for."""
        own = (self.sequence, self.start + self.count)
        return [own] if self.cross is None else [own, (self.cross, self.cross.length)]


@dataclass(frozen=True)
class Scheduler:
    """Serves urgent requests and then the others, in order of arrival.

    The first can always get pages: no deadlock.
    """

    cache: KVCache
    max_batch: int
    prefill: PrefillBudget

    def choose(self, waiting: Sequence[ExtendJob], most: int, seconds: float) -> list[ExtendJob]:
        self.cache.collect()
        most = min(self.max_batch, most)
        if len(urgent := [job for job in waiting if job.urgent]) > most:
            waiting = sorted(urgent, key=lambda job: (job.due, job.request))[:most]
        in_order = sorted(waiting, key=lambda job: (not job.urgent, job.request))
        # Single rows are outside the budget, so decoding goes on beside any prompt.
        prompts = [job for job in in_order[:most] if job.count > 1]
        batch: list[ExtendJob] = []
        try:
            for job in prompts:
                # The last row is always computed, since its output is what the job is for.
                if job.keys is not None:
                    self.cache.reuse_prefix(job.sequence, job.keys[job.done : -1])
            rows = dict(
                zip(
                    prompts,
                    self.prefill.share([job.as_prompt for job in prompts], seconds),
                    strict=True,
                )
            )
            for job in in_order:
                job.next_rows = rows.get(job, 0) if job.count > 1 else 1
                if job.next_rows and self._make_room(job, batch):
                    batch.append(job)
                if len(batch) == most:
                    break
        except Exception as error:  # such as no memory to move a context to or from the host
            raise SchedulingError(job) from error
        return batch

    def _make_room(self, job: ExtendJob, batch: list[ExtendJob]) -> bool:
        cache = self.cache
        job.sequence.request = job.request
        if job.cross is None and cache.has_room(job.sequence, job.start + job.count):
            return True

        def shortfall() -> int:
            return (
                sum(cache.pages_needed(sequence, length) for sequence, length in job.needs)
                - cache.table.available
            )

        for sequence, _ in job.needs:
            sequence.request = job.request
        if shortfall() > 0:
            # Youngest first. An older request that is not in the batch is stalled, so its turn
            # comes after them.
            running = {sequence for other in (job, *batch) for sequence, _ in other.needs}
            victims = sorted(set(cache.resident) - running, key=lambda sequence: sequence.request)
            # As a last resort its own: restored, they share no page and so need no spare to copy
            # to.
            if not batch:
                victims[:0] = running.intersection(cache.resident)
            elif sum(len(sequence.pages) for sequence in victims) < shortfall():
                return False
            while victims and shortfall() > 0:
                cache.preempt(victims.pop())
            if shortfall() > 0:
                return False
        for sequence, length in job.needs:
            cache.reserve(sequence, length)
        return True
