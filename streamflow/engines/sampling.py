"""Token sampling whose randomness depends on a request's seed and position, never on its batch or
device.
"""

import hashlib
import itertools
from array import array
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels.sampling import COLDEST, LOW_32, draw_tokens
from .device.later import Later, is_pending, value_of
from .device.staging import Staging

_FIXED_CANDIDATES = 64
_FIXED_PENALISED = 1024


def derive_seed(*parts: object) -> int:
    """A 63-bit seed that is a fixed function of numbers and strings, the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


@dataclass(frozen=True, slots=True)
class Sampling:
    """One request's settings. The default is greedy. A `top_k` of 0 is no limit."""

    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    penalised: Collection[int | Later[int]] = ()
    """The ids to which `repetition_penalty` applies.

    `Later`s must come last, as `remember` leaves them.
    """


def remember(ids: Sequence[int | Later[int]], token: Later[int]) -> list[int | Later[int]]:
    """`ids` and `token`, for `Sampling.penalised`. Repeats are dropped as they become known."""
    known, pending = _split_off_laters(ids)
    while pending and not is_pending(pending[0]):
        if (value := value_of(pending.pop(0))) not in known:
            known.append(value)
    return [*known, *pending, token]


def _split_off_laters(ids: Collection[Any]) -> tuple[list[Any], list[Later[int]]]:
    known = list(ids)
    laters = list[Later[int]]()
    while known and type(known[-1]) is Later:
        laters.insert(0, known.pop())
    return known, laters


Path = tuple[int | None, bool]
"""What sampling launches for a batch: how many candidates it takes, if not all, and whether it
penalises.
"""


def stage_sampling(
    settings: Sequence[Sampling], positions: Sequence[int], staging: Staging, fixed: bool
) -> Path:
    """If `fixed`, sizes are rounded up, so that most batches take the same path and one graph
    serves them.
    """
    random = [row for row in settings if row.temperature >= COLDEST]
    candidates = None
    if not random or any(row.top_k or row.top_p < 1 for row in random):
        most = max((row.top_k or LOW_32 for row in random), default=1)
        candidates = _rounded(most, _FIXED_CANDIDATES) if fixed else most
    shaping = array("f")
    counts = array("q")
    for row, position in zip(settings, positions, strict=True):
        shaping.extend((row.temperature, row.top_p if row.top_p < 1 else 2))
        counts.extend(
            (row.top_k or LOW_32, derive_seed(row.seed, position) & LOW_32 if random else 0)
        )
    staging.add(torch.frombuffer(shaping, dtype=torch.float32).view(-1, 2))
    staging.add(torch.frombuffer(counts, dtype=torch.int64).view(-1, 2))
    if penalises := any(row.repetition_penalty != 1 for row in settings):
        _stage_penalties(settings, staging, fixed)
    return candidates, penalises


def _stage_penalties(settings: Sequence[Sampling], staging: Staging, fixed: bool) -> None:
    """Short rows are padded with -1, which stands for their first id.

    Empty ones have id 0, at no penalty.
    """
    rows = [row.penalised if row.repetition_penalty != 1 else () for row in settings]
    width = max(1, *map(len, rows))
    ids = np.full((len(rows), _rounded(width, _FIXED_PENALISED) if fixed else width), -1)
    ids[:, 0] = 0
    pending: dict[int, Later[int]] = {}
    for index, (known, laters) in enumerate(map(_split_off_laters, rows)):
        ids[index, : len(known)] = known
        pending |= enumerate(laters, index * ids.shape[1] + len(known))
    staging.add_ids(torch.from_numpy(ids), pending)
    penalties = [[row.repetition_penalty if len(row.penalised) else 1] for row in settings]
    staging.add(torch.tensor(penalties, dtype=torch.float32))


class Sampler:
    """Takes from `staged` what `stage_sampling` added."""

    def __init__(self, path: Path, staged: Iterator[Callable[[], Tensor]]) -> None:
        self._candidates, penalises = path
        self._shaping, self._counts, *self._penalties = itertools.islice(
            staged, 4 if penalises else 2
        )

    def sample(self, logits: Tensor, draw: int = 0) -> Tensor:
        """[batch, vocabulary] -> [batch].

        A step that samples several times gives each a different `draw`.
        """
        if self._penalties:
            logits = logits.float()
            (ids, penalty) = (read() for read in self._penalties)
            ids = torch.where(ids < 0, ids[:, :1], ids)
            seen = logits.gather(1, ids)
            logits = logits.scatter(1, ids, torch.where(seen > 0, seen / penalty, seen * penalty))
        return draw_tokens(logits, self._shaping(), self._counts(), self._candidates, draw)


def _rounded(count: int, least: int) -> int:
    while least < count:
        least *= 4
    return least
