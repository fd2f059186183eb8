"""Measures audio as a client would play it, starting at the first piece."""

import time
from collections.abc import Callable


class PlaybackMeter:
    """Records the pieces and stalls of one stream. Times are seconds since the meter was made."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self.started = clock()
        self.pieces: list[tuple[float, float]] = []
        """When each came, and how long it plays."""
        self.stalls: list[float] = []
        self.seconds = 0.0
        self.runs_dry_at = 0.0

    @property
    def now(self) -> float:
        return self._clock() - self.started

    @property
    def first_audio(self) -> float | None:
        return self.pieces[0][0] if self.pieces else None

    @property
    def real_time_factor(self) -> float | None:
        return self.pieces[-1][0] / self.seconds if self.pieces else None

    def add(self, seconds: float) -> None:
        if not seconds:
            return
        now = self.now
        if now > self.runs_dry_at and self.pieces:
            self.stalls.append(now - self.runs_dry_at)
        self.pieces.append((now, seconds))
        self.runs_dry_at = max(self.runs_dry_at, now) + seconds
        self.seconds += seconds

    def __str__(self) -> str:
        if self.first_audio is None:
            return f"waiting for audio: {self.now:.1f} s"
        buffered = max(self.runs_dry_at - self.now, 0)
        return (
            f"first audio {self.first_audio * 1000:.0f} ms | buffer {buffered:.1f} s | "
            f"real-time factor {self.real_time_factor:.2f} | stalls {len(self.stalls)}"
        )
