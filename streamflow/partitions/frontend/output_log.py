"""What a client has been sent, in brief, so that a replay can be checked and then spliced on."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from ...media.audio import Audio

_SAMPLED_VALUES = 64
_TOLERANCE = 1e-3


class OutputLog:
    """Owns a fingerprint of each output so far, and how far the present attempt has come."""

    def __init__(self) -> None:
        self._fingerprints: defaultdict[str, list[object]] = defaultdict(list)
        self._position: Counter[str] = Counter()
        self.diverged = False

    def rewind(self) -> None:
        self._position.clear()

    def is_new(self, name: str, value: object) -> bool:
        """Whether the client is to get it. One that it already has is compared instead."""
        fingerprints = self._fingerprints[name]
        index = self._position[name]
        self._position[name] += 1
        if index == len(fingerprints):
            fingerprints.append(_fingerprint(value))
            return not self.diverged
        if not alike(fingerprints[index], _fingerprint(value)):
            self.diverged = True
        return False

    @property
    def caught_up(self) -> bool:
        if self.diverged:
            return False
        return all(self._position[name] == len(each) for name, each in self._fingerprints.items())


def _fingerprint(value: object) -> object:
    """A different token changes all of a chunk, so a few of its values are enough to tell."""
    if isinstance(value, Audio):
        value = value.samples
    if isinstance(value, np.ndarray):
        return value.shape, value.flat[:: value.size // _SAMPLED_VALUES + 1]
    return value


def alike(ours: Any, theirs: Any) -> bool:
    """Equal, but for the rounding that another batch or kernel brings."""
    if type(ours) is not type(theirs):
        return False
    if isinstance(ours, Audio):
        return alike(ours.samples, theirs.samples)
    if isinstance(ours, np.ndarray | float):
        same_shape = np.shape(ours) == np.shape(theirs)
        return same_shape and bool(np.allclose(ours, theirs, rtol=0, atol=_TOLERANCE))
    if isinstance(ours, dict):
        return ours.keys() == theirs.keys() and all(alike(ours[key], theirs[key]) for key in ours)
    if isinstance(ours, list | tuple):
        return len(ours) == len(theirs) and all(map(alike, ours, theirs))
    return bool(ours == theirs)
