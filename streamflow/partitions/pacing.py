"""Listeners' clocks, and how many listeners to take on. The time is always passed in."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from ..errors import BUSY, UnavailableError

SAFE_SLACK_SECONDS = 1.0
WORK_REPORT_SECONDS = 0.05

_HEADROOM = 0.9
_QUICK_SECONDS, _STEADY_SECONDS, _PROOF_SECONDS = 1, 4, 300
_FULL_ABOVE, _CROWDED_ABOVE = 0.8, 1 / 3
_CUSHION_SECONDS, _LONGEST_HOLD_SECONDS = 0.4, 3
_SLOW_START_SECONDS, _SLOW_START_LOAD = 0.5, 3
_OVERLOAD_SECONDS = 5
_BLOCKED_AFTER_SECONDS = 1
_MIN_PATIENCE_SECONDS = 0.5  # for a stream that is admitted at the end of its wait
_ASSUMED_STREAM_SECONDS = 20  # until one has finished
_MAX_RETRY_SECONDS = 60  # older OpenAI SDKs ignore a longer Retry-After, and come back at once


@dataclass(frozen=True)
class Pacing:
    by_deadline: bool = True
    """If not, work is done in its order of arrival and every request is taken."""
    max_wait: float | None = None
    """The seconds that a stream may wait for others, to be admitted and then to sound, before it is refused.

    None starts every one at once.
    """


class Playback:
    """A listener who starts playing once the first audio has been let through."""

    def __init__(self, now: float, is_held_up: Callable[[], bool] = lambda: False) -> None:
        """`is_held_up` says whether the request may be waiting for its client, to read or to send."""
        self.asked = self.admitted = self.last_heard = self._first_made = now
        self.began: float | None = None
        self.seconds = self._first_piece = self._last_piece = self._dry_at = 0.0
        self.underruns = 0
        self._is_held_up, self._excused = is_held_up, False

    def excuse(self) -> None:
        """The client has held it up, so a gap before the next piece is no underrun."""
        self._excused = True

    def hear(self, seconds: float, now: float) -> bool:
        """True if the listener had run dry."""
        underrun = self.began is not None and now > self._dry_at and not (self._excused or self._is_held_up())
        if not self.seconds:
            self._first_made, self._first_piece = now, seconds
        self._dry_at, self._last_piece, self.last_heard = max(self._dry_at, now) + seconds, seconds, now
        self.seconds, self.underruns, self._excused = self.seconds + seconds, self.underruns + underrun, False
        return underrun

    def has_cushion(self, now: float) -> bool:
        """Or has waited for one long enough."""
        patience = 2 * _CUSHION_SECONDS if self._is_held_up() else _LONGEST_HOLD_SECONDS
        return self.seconds >= _CUSHION_SECONDS or (self.seconds > 0 and now - self._first_made >= patience)

    def begin(self, now: float) -> None:
        self.began, self._dry_at = now, now + self.seconds

    def slack(self, now: float) -> float:
        return 0 if self.began is None else max(self._dry_at - now, 0)

    def can_afford_doubling(self, now: float) -> bool:
        """Whether a chunk twice as long as the last would come in good time, at the speed so far."""
        elapsed, made = now - self._first_made, self.seconds - self._first_piece
        falls_behind_anyway = self.underruns > 0 and made < elapsed  # only the efficiency of large chunks can help
        return falls_behind_anyway or self.slack(now) * made >= 3 * self._last_piece * elapsed

    def is_slow_to_start(self, now: float) -> bool:
        return self.began is None and now - self.admitted > _SLOW_START_SECONDS and not self._is_held_up()

    def is_blocked(self, now: float) -> bool:
        return now - self.last_heard > self._last_piece + _BLOCKED_AFTER_SECONDS and self._is_held_up()


class _Reading:
    """The audio made for each second that the busiest worker spent on it, over about `memory` seconds of work."""

    def __init__(self, memory: float) -> None:
        self.audio = self.streams = 0.0
        self._memory, self._work = memory, dict[str, float]()

    def worked(self, worker: str, seconds: float, streams: int) -> None:
        self._work[worker] = self._work.get(worker, 0) + seconds
        kept = math.exp(-seconds / self._memory / len(self._work))
        self.audio, self._work = self.audio * kept, {name: work * kept for name, work in self._work.items()}
        self.streams = self.streams * kept + streams * (1 - kept)

    @property
    def speed(self) -> float:
        return self.audio / (max(self._work.values(), default=0) + WORK_REPORT_SECONDS)


class Admission:
    """Starts a stream when the machine has been measured to have room for it, or refuses it.

    Batching raises the audio made in a second as streams are added. So a reading errs low, admitting up to it leads to
    a higher one, and the highest stands until the machine is seen to be full with fewer.
    """

    def __init__(self, max_wait: float | None) -> None:
        self.playing: set[Playback] = set()
        self.waiting: deque[Playback] = deque()
        self._max_wait = max_wait
        self._quick, self._steady = _Reading(_QUICK_SECONDS), _Reading(_STEADY_SECONDS)
        self._proven = self._usual_seconds = 0.0
        self._too_slow_for_one = False
        self._overloaded_until = -math.inf
        self._promised_until = -math.inf

    @property
    def capacity(self) -> float:
        """How many streams can be kept up with."""
        return max(self._quick.speed, self._proven)

    def worked(self, worker: str, seconds: float, now: float) -> None:
        streams = len(self._counted(now))
        for reading in (self._quick, self._steady):
            reading.worked(worker, seconds, streams)
        full = self._steady.streams > _FULL_ABOVE * self._steady.speed
        self._proven = max(self._steady.speed, 0 if full else self._proven * math.exp(-seconds / _PROOF_SECONDS))

    def is_crowded(self, now: float) -> bool:
        """Whether a new stream may be too slow at first to gain slack, so that it should begin with some."""
        streams = len(self._counted(now))
        return self._max_wait is not None and streams > max(_CROWDED_ABOVE * self.capacity, 1)

    def heard(self, seconds: float) -> None:
        self._quick.audio += seconds
        self._steady.audio += seconds

    def ask(self, stream: Playback, now: float) -> bool:
        """Whether it starts now. If not it waits, or this raises because it could only wait in vain."""
        if not self.waiting and self._has_room(now):
            self.playing.add(stream)
            return True
        assert self._max_wait is not None
        # Under lasting overload a long queue serves no more streams than a short one, and only delays them all.
        if now < self._overloaded_until and self._wait_behind(len(self.waiting)) > self._max_wait / 2:
            raise self.refusal(now)
        self.waiting.append(stream)
        return False

    def decide(self, now: float) -> list[tuple[Playback, UnavailableError | None]]:
        """The waiting streams that now start, and those that are refused."""
        decided: list[tuple[Playback, UnavailableError | None]] = []
        while self.waiting and self._max_wait is not None:
            if self._has_room(now):
                self.playing.add(stream := self.waiting.popleft())
                stream.admitted = stream.last_heard = now
                decided.append((stream, None))
            elif now - self.waiting[0].asked >= self._max_wait:
                decided.append((self.waiting.popleft(), self.refusal(now)))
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

    def patience(self, stream: Playback | None) -> float:
        """What is left of an admitted stream's wait."""
        if stream is None or self._max_wait is None or self._refuses_nobody:
            return math.inf
        return max(self._max_wait - (stream.admitted - stream.asked), _MIN_PATIENCE_SECONDS)

    def refusal(self, now: float) -> UnavailableError:
        """It names a time of its own, after the present streams and those that were refused before.

        A client retries only once or twice, so coming back too soon would lose its request.
        """
        self._overloaded_until = now + _OVERLOAD_SECONDS
        longest = max((stream.seconds for stream in self.playing), default=0)
        each = max(self._usual_seconds or _ASSUMED_STREAM_SECONDS, longest) / max(self.capacity, 1)
        present_end = now + each * (len(self.playing) + len(self.waiting))
        self._promised_until = min(max(self._promised_until, present_end) + each, now + _MAX_RETRY_SECONDS)
        seconds = min(max(math.ceil(self._promised_until - now), 1), _MAX_RETRY_SECONDS)
        error = UnavailableError(
            f"The server is speaking as many streams as it can keep up with. Try again in {seconds} s.", code=BUSY
        )
        error.retry_after = seconds
        return error

    @property
    def _refuses_nobody(self) -> bool:
        # Where not even one stream can be kept up with, refusing others would save nobody from gaps.
        return self._max_wait is None or (self._too_slow_for_one and self.capacity < 1)

    def _has_room(self, now: float) -> bool:
        if self._refuses_nobody:
            return True
        # A start is paid for with what the playing streams can spare. A slow one shows that this is little.
        load = sum(_SLOW_START_LOAD if stream.is_slow_to_start(now) else 1 for stream in self._counted(now))
        return load + 1 <= max(_HEADROOM * self.capacity, 1)

    def _counted(self, now: float) -> list[Playback]:
        return [stream for stream in self.playing if not stream.is_blocked(now)]

    def _wait_behind(self, others: int) -> float:
        return others * self._usual_seconds / max(self.capacity, 1)
