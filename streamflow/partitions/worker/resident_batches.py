"""A worker's resident batches, and when their requests are woken to write their items."""

from collections.abc import Callable, Collection
from typing import Any

from ...engines import DecodeRule, Engine
from ...engines.resident import ResidentBatch

_HOLD_SECONDS_PER_SLOT = 2.5e-4  # about four times what one write to a client costs in all
_MAX_HOLD_SECONDS = 0.06


class ResidentBatches:
    """Owns one batch for each rule.

    Passing on one item costs about as much as passing on several. So when steps are very quick for
    their size, items wait for a few of them. They never wait for any other kind of step.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._batches: dict[DecodeRule, ResidentBatch] = {}
        self._readers_due = 0.0

    @property
    def has_work(self) -> bool:
        return any(each.has_step_in_flight or each.has_new_items for each in self._batches.values())

    @property
    def slots(self) -> int:
        return sum(len(batch.slots) for batch in self._batches.values())

    def of(self, rule: DecodeRule) -> ResidentBatch:
        if rule not in self._batches:
            self._batches[rule] = ResidentBatch(rule)
        return self._batches[rule]

    def poll(self) -> None:
        for batch in self._batches.values():
            batch.poll()

    def wake_readers(self, engines: Collection[Engine[Any]], has_other_jobs: bool) -> bool:
        """Returns whether it woke any. `has_other_jobs` is whether a waiting job is not a slot."""
        batches = [batch for batch in self._batches.values() if batch.has_new_items]
        if not batches:
            return False

        now = self._clock()
        busy = [engine for engine in engines if engine.waiting]
        next_step_adds_items = not has_other_jobs and busy == [each.rule.engine for each in batches]
        if next_step_adds_items and now < self._readers_due:
            return False

        slots = sum(len(batch.slots) for batch in batches)
        self._readers_due = now + min(slots * _HOLD_SECONDS_PER_SLOT, _MAX_HOLD_SECONDS)
        for batch in batches:
            batch.wake_readers()
        return True
