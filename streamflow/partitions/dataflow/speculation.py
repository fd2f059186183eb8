"""Overlap: a loop begins its next turn while the device is still computing whether it has one.

The gate sends the carried values ahead as `Speculated` items. An op fires on them, so that its job
is queued, but nothing that it writes or raises counts until the stop signal is known. Only ops in
the same process ever see such an item.
"""

import contextlib
from collections.abc import Generator
from typing import Any, NamedTuple

from ...engines.device.later import Later, ends_loop


class Speculated(NamedTuple):
    value: Any
    stop: Later[Any]
    """The loop's stop signal. If it turns out true, the item is dropped."""


def loop_goes_on(stop: Later[Any]) -> Generator[Any, Any, bool]:
    """Waits for the stop signal."""
    if not stop.ready:
        with contextlib.suppress(Exception):
            yield stop
    return not ends_loop(stop)
