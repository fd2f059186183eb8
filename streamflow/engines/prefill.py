"""Shares a step's budget of prompt rows among the prompts that wait, so that a long one holds up
nobody else.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

# roughly: a row costs its products, and attention over all that comes before it.
_CONTEXT_THAT_DOUBLES_A_ROW = 2048
_MIN_ROWS = 16
# A step may run to this if it finishes a prompt, since cutting one has a cost too.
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
    """At most `tokens` rows a step, and fewer where that many would make the step too slow for
    others' tokens.
    """

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens
        self._fixed_seconds = math.inf
        self._seconds_per_cost = 0.0

    def note_step(self, cost: float, seconds: float) -> None:
        """`cost` is the sum of `row_cost` over its rows of prompts."""
        self._fixed_seconds = min(self._fixed_seconds, seconds)
        if cost >= _MIN_ROWS:
            self._seconds_per_cost = seconds / cost

    def share(self, prompts: Sequence[Prompt], seconds: float) -> list[int]:
        """Each one's rows in a step of about `seconds`.

        The shortest go first, but the oldest always gets some.
        """
        if not prompts:
            return []
        seconds = max(seconds, _MIN_STEP_OVER_FIXED_COST * self._fixed_seconds)
        first = prompts[0]
        rows = [0] * len(prompts)
        sure_share = min(_MIN_ROWS, max(self.tokens // 4, 1))
        rows[0] = min(first.remaining, sure_share) if first.divisible else first.remaining
        rows_left = self.tokens - rows[0]
        spent = rows[0] * first.row_cost * self._seconds_per_cost
        for index in sorted(range(len(prompts)), key=lambda index: prompts[index].remaining):
            prompt = prompts[index]
            wanted = prompt.remaining - rows[index]
            row_seconds = prompt.row_cost * self._seconds_per_cost
            if not prompt.divisible:
                more = wanted if wanted <= rows_left else 0  # otherwise it waits until it is first
            elif spent + wanted * row_seconds <= max(seconds, _FINISHING_SECONDS):
                more = min(wanted, rows_left)
            else:
                more = (
                    min(int((seconds - spent) / row_seconds), rows_left) if spent < seconds else 0
                )
            more = max(more, 0)
            rows[index] += more
            rows_left -= more
            spent += more * row_seconds
        return rows
