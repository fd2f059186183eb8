"""Chunked prefill: shares a step's rows among prompts, so that a long one holds up no other."""

import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

# A row costs its matrix products, plus attention over its context. At about this length of
# context, the two are equal.
_CONTEXT_THAT_DOUBLES_A_ROW = 2048
_MIN_ROWS = 16
_MIN_JOBS = 32
# A step may take this long if it finishes a prompt, since cutting one has a cost too.
_FINISHING_SECONDS = 0.4
# In a shorter step, too much of the time would go to reading the weights.
_MIN_STEP_OVER_FIXED_COST = 4


class Prompt(NamedTuple):
    remaining: int
    context: int
    """The entries before those rows."""
    divisible: bool

    @property
    def row_cost(self) -> float:
        return 1 + self.context / _CONTEXT_THAT_DOUBLES_A_ROW


class PrefillBudget:
    """Owns the estimate of what a prompt's row costs, and limits a step's rows by it.

    A step gets at most `tokens` rows, and fewer if that many would delay other requests' tokens.
    """

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens
        self._fixed_seconds = math.inf
        self._seconds_per_cost = 0.0
        self._seconds_per_row = 0.0

    def record_step(self, cost: float, seconds: float) -> None:
        """Learns from a step. `cost` is the sum of `row_cost` over its rows of prompts."""
        self._fixed_seconds = min(self._fixed_seconds, seconds)
        if cost >= _MIN_ROWS:
            self._seconds_per_cost = seconds / cost

    def record_rows(self, rows: int, seconds: float) -> None:
        """Learns from a step's rows of every kind."""
        if rows >= _MIN_JOBS:
            self._seconds_per_row = seconds / rows

    def max_jobs(self, seconds: float) -> int:
        """Returns how many requests can have a row each in a step of about `seconds`."""
        if not self._seconds_per_row or seconds == math.inf:
            return sys.maxsize
        seconds = max(seconds, _MIN_STEP_OVER_FIXED_COST * self._fixed_seconds)
        return max(int(seconds / self._seconds_per_row), _MIN_JOBS)

    def share(self, prompts: Sequence[Prompt], seconds: float) -> list[int]:
        """Returns how many rows each prompt gets in a step of about `seconds`.

        The shortest go first, but the oldest, which is first in `prompts`, always gets some.
        """
        if not prompts:
            return []
        seconds = max(seconds, _MIN_STEP_OVER_FIXED_COST * self._fixed_seconds)

        oldest = prompts[0]
        rows = [0] * len(prompts)
        guaranteed = min(_MIN_ROWS, max(self.tokens // 4, 1))
        rows[0] = min(oldest.remaining, guaranteed) if oldest.divisible else oldest.remaining
        rows_left = self.tokens - rows[0]
        spent = rows[0] * oldest.row_cost * self._seconds_per_cost

        shortest_first = sorted(range(len(prompts)), key=lambda index: prompts[index].remaining)
        for index in shortest_first:
            prompt = prompts[index]
            wanted = prompt.remaining - rows[index]
            row_seconds = prompt.row_cost * self._seconds_per_cost
            if not prompt.divisible:
                # If it does not fit, it waits until it is the oldest.
                granted = wanted if wanted <= rows_left else 0
            elif spent + wanted * row_seconds <= max(seconds, _FINISHING_SECONDS):
                granted = min(wanted, rows_left)
            elif spent < seconds:
                affordable = int((seconds - spent) / row_seconds)
                granted = min(affordable, rows_left)
            else:
                granted = 0
            granted = max(granted, 0)
            rows[index] += granted
            rows_left -= granted
            spent += granted * row_seconds
        return rows
