"""Which replica of each worker a request uses: the one that has its conversation's prefix, or else the least loaded."""

import hashlib
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ..graph import Walk
from ..graph.streams import Stage
from ..topology.resolved import placed

_WORTH_A_CACHED_PREFIX = 4
"""How many more requests than the least loaded a replica may have, and still be kept to."""
_REMEMBERED_PREFIXES = 1 << 16


class Router:
    def __init__(self, placement: Mapping[str, str], replicas: Mapping[str, Sequence[str]]) -> None:
        self.replicas = replicas
        self.down: set[str] = set()
        self._placement = placement
        self._roles: dict[Walk, dict[Stage, str]] = {}
        self.load: Counter[str] = Counter()
        self._turns: Counter[str] = Counter()
        self._last_used: OrderedDict[tuple[str, bytes], str] = OrderedDict()

    def roles(self, walk: Walk) -> dict[Stage, str]:
        if walk not in self._roles:
            self._roles[walk] = {stage: placed(self._placement, walk, stage) for stage in walk.stages if stage.node}
        return self._roles[walk]

    def can_serve(self, role: str) -> bool:
        return not self.down.issuperset(self.replicas[role])

    def take(self, role: str, messages: Sequence[Any]) -> str:
        """A replica that is up, which there must be. It counts as loaded until `give_back`."""
        up = [name for name in self.replicas[role] if name not in self.down]
        # Among equals, the one that has had fewest requests, so that conversations spread over idle replicas too.
        chosen = min(up, key=lambda name: (self.load[name], self._turns[name]))
        if len(self.replicas[role]) > 1:
            keys = [(role, digest) for digest in _prefixes(messages)]
            known = next((self._last_used[key] for key in reversed(keys) if key in self._last_used), chosen)
            if known in up and self.load[known] <= self.load[chosen] + _WORTH_A_CACHED_PREFIX:
                chosen = known
            for key in keys[-2:]:  # a client may send the last message again in another form, such as a transcript
                self._last_used[key] = chosen
                self._last_used.move_to_end(key)
            while len(self._last_used) > _REMEMBERED_PREFIXES:
                self._last_used.popitem(last=False)
        self.load[chosen] += 1
        self._turns[chosen] += 1
        return chosen

    def give_back(self, worker: str) -> None:
        self.load[worker] -= 1


def _prefixes(messages: Sequence[Any]) -> Iterator[bytes]:
    """A digest of each that reaches a user's message. A system prompt alone is common to many conversations."""
    digest, begun = hashlib.blake2b(digest_size=16), False
    for message in messages:
        _add(digest, message)
        if begun := begun or message["role"] == "user":
            yield digest.digest()


def _add(digest: Any, value: Any) -> None:
    if isinstance(value, Tensor | np.ndarray):
        flat = value.reshape(-1)
        digest.update(repr((value.shape, flat[:: len(flat) // 64 + 1].tolist())).encode())
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            _add(digest, part)
    else:
        digest.update(value if isinstance(value, bytes) else repr(value).encode())
