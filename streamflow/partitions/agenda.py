"""Which of a worker's engines steps next, and for whom. The stream that is closest to running dry goes first."""

import math
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ..engines import Engine, Job
from .pacing import SAFE_SLACK_SECONDS

_HEAD_START_SECONDS = 0.1
_NEW_STREAM_SLACK = 0.9  # nobody hears a gap before the first sound, so those close to one go first
_IMPATIENT_AFTER_SECONDS = 0.25
_FAR_AHEAD_SECONDS = 1.0
_MEMORY_SECONDS = 4
_NEXT_PIECE_WORK = 2  # times the usual, since chunks double
_LEAST_SHARE = 0.1  # of its slack is left to a stream, so that late ones keep their order


@dataclass
class _Wait:
    """How long other listeners' steps may keep a new stream waiting, and how long they have."""

    patience: float
    seconds: float = 0.0


class Agenda:
    """Every job is due at some time, and the earliest decides.

    One that no listener waits for is due when it is submitted. A stream's are due when its time to spare will have
    fallen to what is safe. They can be overdue by no more than that, so other work does not starve.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self.engines: dict[Engine[Any], float] = {}
        """Each with the earliest time at which its jobs count as submitted."""
        self._streams: dict[int, float | None] = {}  # by request: when it runs dry, once it has begun
        self._unheard: dict[int, _Wait] = {}  # the streams that have yet to sound
        self._held_back: set[int] = set()
        self._just_fed: set[int] = set()
        self._work = self._pieces = 0.0  # for listeners, of late

    def expect_audio(self, request: int, patience: float = math.inf) -> None:
        if request not in self._streams:
            self._streams[request] = None
            self._unheard[request] = _Wait(patience)

    def feed(self, request: int) -> None:
        """Audio has left for it. `pace` will say how much, but only after the next step has been chosen."""
        if request in self._streams:
            self._just_fed.add(request)

    def pace(self, request: int, slack: float, may_grow: bool) -> None:
        """Its listener has `slack` seconds left to play."""
        if request in self._streams:
            self._streams[request] = self.clock() + slack
            self._just_fed.discard(request)
            self._unheard.pop(request, None)
            self._pieces += 1
            (self._held_back.discard if may_grow else self._held_back.add)(request)

    def forget(self, request: int) -> None:
        self._streams.pop(request, None)
        self._unheard.pop(request, None)
        self._held_back.discard(request)
        self._just_fed.discard(request)

    def is_heard(self, request: int) -> bool:
        return request in self._streams

    @property
    def has_listeners(self) -> bool:
        return bool(self._streams)

    def may_grow(self, request: int) -> bool:
        return request not in self._held_back

    def add(self, job: Job, first: bool) -> None:
        """A stage's `first` job stands between the request and its first output. The others wait, but only so long."""
        job.due = job.submitted = self.clock() - _HEAD_START_SECONDS * first
        self.engines.setdefault(job.engine, 0.0)

    def choose(self, jobs: Collection[Job]) -> tuple[Engine[Any], float]:
        """The engine, and the latest `due` that its batch may include. It sets the jobs' `due` and `urgent`."""
        now, streams, engines = self.clock(), self._streams, self.engines
        to_spare = self._time_to_spare({job.rank for job in jobs}, now)
        to_spare |= self._rank_impatient(to_spare, now)

        def urgency(job: Job) -> tuple[float, int, float]:
            waiting_since = max(job.submitted, engines[job.engine])
            if job.rank not in streams:
                job.urgent = bool(streams) and job.submitted < now - SAFE_SLACK_SECONDS
                return waiting_since, 0, waiting_since
            job.due = now + to_spare.get(job.rank, _NEW_STREAM_SLACK) - SAFE_SLACK_SECONDS
            job.urgent = job.due <= now
            # A stream in a hurry finishes the audio that is nearly made before it works ahead.
            return job.due, -job.depth * job.urgent, waiting_since

        first = min(jobs, key=urgency)
        # A smaller batch is quicker. Otherwise streams that are far ahead come along, which is cheap.
        return first.engine, now + _FAR_AHEAD_SECONDS if first.urgent and first.rank in streams else float("inf")

    def stepped(self, engine: Engine[Any], started: float, for_listener: bool) -> None:
        """It now gives way for as long as it took, so that a burst of slow jobs cannot shut out the quick ones."""
        seconds = self.clock() - started
        self.engines[engine] = started + 2 * seconds - _HEAD_START_SECONDS
        if for_listener:
            kept = math.exp(-seconds / _MEMORY_SECONDS)
            self._work, self._pieces = self._work * kept + seconds, self._pieces * kept

    def pass_over(self, jobs: Collection[Job], served: Collection[int], seconds: float) -> list[int]:
        """A step for other listeners has kept new streams' `jobs` waiting. Returns those now out of patience."""
        if not self._unheard:
            return []
        exhausted = []
        for request in {job.rank for job in jobs}.intersection(self._unheard).difference(served):
            wait = self._unheard[request]
            if wait.seconds <= wait.patience < wait.seconds + seconds:
                exhausted.append(request)
            wait.seconds += seconds
        return exhausted

    def _rank_impatient(self, to_spare: Mapping[int, float], now: float) -> dict[int, float]:
        """A new stream that has been kept waiting goes before all but those that really are about to run dry."""
        impatient = [request for request, wait in self._unheard.items() if wait.seconds > _IMPATIENT_AFTER_SECONDS]
        if not impatient:
            return {}
        dry_soon = now + _NEW_STREAM_SLACK
        most_urgent = [spare for request, spare in to_spare.items() if (self._streams[request] or now) < dry_soon]
        return dict.fromkeys(impatient, min(max(most_urgent, default=0) + 1e-3, _NEW_STREAM_SLACK))

    def _time_to_spare(self, requests: Collection[int], now: float) -> dict[int, float]:
        """For each that is playing, how long its next piece can be put off before it or a later one would be late."""
        playing = [
            (max(dry_at - now, 0) + SAFE_SLACK_SECONDS * (request in self._just_fed), request)
            for request in requests
            if (dry_at := self._streams.get(request)) is not None
        ]
        piece_work, latest_start, to_spare = _NEXT_PIECE_WORK * self._work / (self._pieces + 1), math.inf, {}
        for slack, request in sorted(playing, reverse=True):
            latest_start = min(latest_start, slack) - piece_work
            to_spare[request] = max(latest_start, _LEAST_SHARE * slack)
        return to_spare
