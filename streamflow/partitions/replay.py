"""What a client has been sent, in brief, so that a second run of its request can be checked and then spliced on."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from ..audio import Audio

_VALUES_KEPT = 64
_TOLERANCE = 1e-3


class Sent:
    def __init__(self) -> None:
        self._briefs: defaultdict[str, list[Any]] = defaultdict(list)
        self._made: Counter[str] = Counter()
        self.diverged = False

    def rewind(self) -> None:
        self._made.clear()

    def is_new(self, name: str, value: Any) -> bool:
        briefs, index = self._briefs[name], self._made[name]
        self._made[name] += 1
        if index == len(briefs):
            briefs.append(_brief(value))
            return not self.diverged
        self.diverged |= not alike(briefs[index], _brief(value))
        return False

    @property
    def caught_up(self) -> bool:
        return not self.diverged and all(self._made[name] == len(briefs) for name, briefs in self._briefs.items())


def _brief(value: Any) -> Any:
    """Another token changes all of a chunk, so some of its values are enough to tell."""
    if isinstance(value, Audio):
        value = value.samples
    if isinstance(value, np.ndarray):
        return value.shape, value.flat[:: value.size // _VALUES_KEPT + 1]
    return value


def alike(ours: Any, theirs: Any) -> bool:
    """Equal, but for the rounding that another batch or kernel brings."""
    if type(ours) is not type(theirs):
        return False
    if isinstance(ours, Audio):
        return alike(ours.samples, theirs.samples)
    if isinstance(ours, np.ndarray | float):
        return np.shape(ours) == np.shape(theirs) and bool(np.allclose(ours, theirs, rtol=0, atol=_TOLERANCE))
    if isinstance(ours, dict):
        return ours.keys() == theirs.keys() and all(alike(ours[key], theirs[key]) for key in ours)
    if isinstance(ours, list | tuple):
        return len(ours) == len(theirs) and all(map(alike, ours, theirs))
    return bool(ours == theirs)
