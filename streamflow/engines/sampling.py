"""Token sampling. A draw depends on the request's seed and position, not its batch or device."""

import hashlib
from array import array
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels.sampling import LOW_32, draw_tokens
from ..kernels.sampling_constants import MIN_TEMPERATURE
from .device.later import Later, is_pending, value_of
from .device.staging import Staging

_FIXED_CANDIDATES = 64
_FIXED_PENALISED = 1024


def derive_seed(*parts: object) -> int:
    """A 63-bit seed that is a fixed function of numbers and strings, the same in every process."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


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
        value = value_of(pending.pop(0))
        if value not in known:
            known.append(value)
    return [*known, *pending, token]


def _split_off_laters(ids: Collection[Any]) -> tuple[list[Any], list[Later[int]]]:
    known = list(ids)
    laters = list[Later[int]]()
    while known and type(known[-1]) is Later:
        laters.insert(0, known.pop())
    return known, laters


SamplerVariant = tuple[int | None, bool]
"""How many candidates a batch's sampling takes (None for all), and whether it penalises."""


def stage_sampling(
    settings: Sequence[Sampling], positions: Sequence[int], staging: Staging, fixed: bool
) -> SamplerVariant:
    """Stages a batch's sampling settings.

    If `fixed`, sizes are rounded up, so that most batches have one variant and share its graph.
    """
    random_rows = [row for row in settings if row.temperature >= MIN_TEMPERATURE]
    candidates = None
    if not random_rows or any(row.top_k or row.top_p < 1 for row in random_rows):
        max_top_k = max((row.top_k or LOW_32 for row in random_rows), default=1)
        candidates = _round_up(max_top_k, _FIXED_CANDIDATES) if fixed else max_top_k

    floats = array("f")
    integers = array("q")
    for row, position in zip(settings, positions, strict=True):
        top_p = row.top_p if row.top_p < 1 else 2  # no sum of probabilities reaches 2
        seed = derive_seed(row.seed, position) & LOW_32 if random_rows else 0
        floats.extend((row.temperature, top_p))
        integers.extend((row.top_k or LOW_32, seed))
    staging.add(torch.frombuffer(floats, dtype=torch.float32).view(-1, 2))
    staging.add(torch.frombuffer(integers, dtype=torch.int64).view(-1, 2))

    penalises = any(row.repetition_penalty != 1 for row in settings)
    if penalises:
        _stage_penalties(settings, staging, fixed)
    return candidates, penalises


def _stage_penalties(settings: Sequence[Sampling], staging: Staging, fixed: bool) -> None:
    """Stages a row of ids and a penalty for each request.

    A short row is padded with -1, which stands for its first id. An empty row has id 0, at no
    penalty.
    """
    rows = [row.penalised if row.repetition_penalty != 1 else () for row in settings]
    width = max(1, *map(len, rows))
    if fixed:
        width = _round_up(width, _FIXED_PENALISED)

    ids = np.full((len(rows), width), -1)
    ids[:, 0] = 0
    pending: dict[int, Later[int]] = {}
    for index, row_ids in enumerate(rows):
        known, laters = _split_off_laters(row_ids)
        ids[index, : len(known)] = known
        pending |= enumerate(laters, index * width + len(known))
    staging.add_ids(torch.from_numpy(ids), pending)

    penalties = [[row.repetition_penalty if len(row.penalised) else 1] for row in settings]
    staging.add(torch.tensor(penalties, dtype=torch.float32))


class Sampler:
    """Samples one step's tokens, with the settings that `stage_sampling` staged."""

    def __init__(self, variant: SamplerVariant, staged: Iterator[Callable[[], Tensor]]) -> None:
        self._candidates, penalises = variant
        self._temperature_and_top_p = next(staged)
        self._top_k_and_seed = next(staged)
        self._penalties = (next(staged), next(staged)) if penalises else None

    def sample(self, logits: Tensor, draw: int = 0) -> Tensor:
        """[batch, vocabulary] -> [batch].

        A step that samples several times gives each a different `draw`.
        """
        if self._penalties:
            logits = logits.float()
            read_ids, read_penalty = self._penalties
            ids = read_ids()
            penalty = read_penalty()
            ids = torch.where(ids < 0, ids[:, :1], ids)
            seen = logits.gather(1, ids)
            logits = logits.scatter(1, ids, torch.where(seen > 0, seen / penalty, seen * penalty))
        return draw_tokens(
            logits, self._temperature_and_top_p(), self._top_k_and_seed(), self._candidates, draw
        )


def _round_up(count: int, smallest: int) -> int:
    """Rounds up to `smallest` times a power of four."""
    size = smallest
    while size < count:
        size *= 4
    return size
