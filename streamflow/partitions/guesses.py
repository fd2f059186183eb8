"""Overlap: a loop begins its next turn while the device is still computing whether there should be one.

The gate sends the carried values ahead as guesses. An op fires on a guess, so that its job is queued, but nothing
that it writes or raises counts until the stop signal is known. Only other such ops ever see a guess.
"""

import contextlib
from collections.abc import Generator
from typing import Any, NamedTuple

from ..engines.later import Later, ends_loop


class Guess(NamedTuple):
    value: Any
    unless: Later[Any]
    """The loop's stop signal."""


def holds(stop: Later[Any]) -> Generator[Any, Any, bool]:
    """Waits to learn whether the turn after `stop` is wanted."""
    if not stop.ready:
        with contextlib.suppress(Exception):
            yield stop
    return not ends_loop(stop)
