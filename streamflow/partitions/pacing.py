"""Listeners' clocks, and how many listeners to take on. The time is always passed in."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from ..errors import BUSY, UnavailableError

SAFE_SLACK_SECONDS = 1.0
WORK_REPORT_SECONDS = 0.05

_HEADROOM = 0.85
_SPEED_TO_GAIN_SLACK = 2  # chunks double, so below this speed a stream runs dry before it has any to spare
_MEMORY_SECONDS = 5
_BLOCKED_AFTER_SECONDS = 1


@dataclass(frozen=True)
class Pacing:
    by_deadline: bool = True
    """If not, work is done in its order of arrival and every request is taken."""
    max_wait: float | None = None
    """The seconds that a stream may wait for its turn before it is refused. None starts every one at once."""


class Playback:
    """A listener who starts playing at the first piece of audio."""

    def __init__(self, now: float, is_held_up: Callable[[], bool] = lambda: False) -> None:
        """`is_held_up` says whether the request may be waiting for its client, to read or to send."""
        self.asked = self.last_heard = now
        self.first_audio: float | None = None
        self.seconds = self._last_piece = self._dry_at = 0.0
        self.underruns = 0
        self._is_held_up, self._excused = is_held_up, False

    def excuse(self) -> None:
        """The client has held it up, so a gap before the next piece is no underrun."""
        self._excused = True

    def hear(self, seconds: float, now: float) -> bool:
        """True if the listener had run dry."""
        underrun = self.first_audio is not None and now > self._dry_at and not (self._excused or self._is_held_up())
        self.first_audio = now if self.first_audio is None else self.first_audio
        self._dry_at, self._last_piece, self.last_heard = max(self._dry_at, now) + seconds, seconds, now
        self.seconds, self.underruns, self._excused = self.seconds + seconds, self.underruns + underrun, False
        return underrun

    def slack(self, now: float) -> float:
        return max(self._dry_at - now, 0)

    def can_afford_doubling(self, now: float) -> bool:
        """Whether a chunk twice as long as the last would come in time, at the speed so far."""
        elapsed, made = now - (self.first_audio or now), self.seconds - self._last_piece
        falls_behind_anyway = made <= elapsed  # then the efficiency of large chunks is all that can help
        return falls_behind_anyway or self.slack(now) * made >= 2 * self._last_piece * elapsed

    def is_blocked(self, now: float) -> bool:
        return now - self.last_heard > self._last_piece + _BLOCKED_AFTER_SECONDS and self._is_held_up()


class Admission:
    """Starts a stream when the machine has been measured to have room for it, or refuses it.

    Capacity is the audio made for each second that the busiest worker spent on it. Batching raises that as streams
    are added, so a reading errs low, and admitting up to it leads to a higher one.
    """

    def __init__(self, max_wait: float | None) -> None:
        self.playing: set[Playback] = set()
        self.waiting: deque[Playback] = deque()
        self._max_wait = max_wait
        self._audio, self._work = 0.0, dict[str, float]()
        self._usual_seconds = 0.0
        self._too_slow_for_one = False
        self._overloaded_until = -math.inf

    @property
    def capacity(self) -> float:
        """How many streams can be kept up with."""
        return self._audio / (max(self._work.values(), default=0) + WORK_REPORT_SECONDS)

    def worked(self, worker: str, seconds: float) -> None:
        self._work[worker] = self._work.get(worker, 0) + seconds
        kept = math.exp(-seconds / _MEMORY_SECONDS / len(self._work))
        self._audio, self._work = self._audio * kept, {name: work * kept for name, work in self._work.items()}

    def heard(self, seconds: float) -> None:
        self._audio += seconds

    def ask(self, stream: Playback, now: float) -> bool:
        """Whether it starts now. If not it waits, or this raises because it could only wait in vain."""
        if not self.waiting and self._has_room(now):
            self.playing.add(stream)
            return True
        assert self._max_wait is not None
        if now < self._overloaded_until and self._wait_behind(len(self.waiting)) > self._max_wait:
            raise self._refusal(now)
        self.waiting.append(stream)
        return False

    def decide(self, now: float) -> list[tuple[Playback, UnavailableError | None]]:
        """The waiting streams that now start, and those that are refused."""
        decided: list[tuple[Playback, UnavailableError | None]] = []
        while self.waiting and self._max_wait is not None:
            if self._has_room(now):
                self.playing.add(stream := self.waiting.popleft())
                stream.last_heard = now
                decided.append((stream, None))
            elif now - self.waiting[0].asked >= self._max_wait:
                decided.append((self.waiting.popleft(), self._refusal(now)))
            else:
                break
        return decided

    def leave(self, stream: Playback) -> None:
        if stream in self.playing:
            self.playing.remove(stream)
            if stream.seconds:
                self._usual_seconds += (stream.seconds - self._usual_seconds) * (0.1 if self._usual_seconds else 1)
                self._too_slow_for_one = stream.underruns > 0
        elif stream in self.waiting:
            self.waiting.remove(stream)

    def _has_room(self, now: float) -> bool:
        # Where not even one stream can be kept up with, refusing others would save nobody from gaps.
        if self._max_wait is None or (self._too_slow_for_one and self.capacity < 1):
            return True
        counted = [stream for stream in self.playing if not stream.is_blocked(now)]
        needy, room = sum(stream.slack(now) < SAFE_SLACK_SECONDS for stream in counted), _HEADROOM * self.capacity
        return not counted or (len(counted) + 1 <= room and (not needy or _SPEED_TO_GAIN_SLACK * (needy + 1) <= room))

    def _wait_behind(self, others: int) -> float:
        return others * self._usual_seconds / max(self.capacity, 1)

    def _refusal(self, now: float) -> UnavailableError:
        self._overloaded_until = now + _MEMORY_SECONDS
        seconds = min(max(math.ceil(self._wait_behind(len(self.waiting) + 1)), 1), 30)
        error = UnavailableError(
            f"The server is speaking as many streams as it can keep up with. Try again in {seconds} s.", code=BUSY
        )
        error.retry_after = seconds
        return error
