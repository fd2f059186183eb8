"""Token sampling whose randomness depends on a request's seed and position, never on its batch or device."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels.rowwise import top_k

NO_TOKEN = -1
"""What is sampled from logits that are not finite."""

_LOW_32 = 0xFFFFFFFF
_COLDEST = 1e-5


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
    penalised: Collection[int] = ()
    """The ids to which `repetition_penalty` applies."""


class Sampler:
    """The settings of a batch, as tensors. What path `sample` takes is settled here, on the host."""

    def __init__(self, settings: Sequence[Sampling], positions: Sequence[int], device: torch.device) -> None:
        def column(values: list[float] | list[int], dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.tensor(values, dtype=dtype).to(device)[:, None]

        self._penalised = None
        penalised = [list(row.penalised) if row.repetition_penalty != 1 else [] for row in settings]
        if width := max(map(len, penalised)):
            # Short rows repeat an id; empty rows point at id 0 with a penalty of 1.
            self._penalised = torch.tensor([ids + (ids[:1] or [0]) * (width - len(ids)) for ids in penalised]).to(
                device
            )
            self._penalty = column(
                [r.repetition_penalty if ids else 1 for r, ids in zip(settings, penalised, strict=True)]
            )

        random = [row for row in settings if row.temperature >= _COLDEST]
        self._greedy = not random
        if random:
            self._truncates = any(row.top_k or row.top_p < 1 for row in random)
            self._candidates = max(row.top_k or _LOW_32 for row in random)
            self._temperature = column([row.temperature for row in settings])
            self._top_k = column([row.top_k or _LOW_32 for row in settings], torch.int64)
            self._top_p = column([row.top_p if row.top_p < 1 else 2.0 for row in settings])
            keys = [derive_seed(row.seed, position) for row, position in zip(settings, positions, strict=True)]
            self._key = column([key & _LOW_32 for key in keys], torch.int64)

    def sample(self, logits: Tensor, draw: int = 0) -> Tensor:
        """[batch, vocabulary] -> [batch]. A step that samples several times gives each a different `draw`."""
        logits = logits.float()
        if self._penalised is not None:
            seen = logits.gather(1, self._penalised)
            logits = logits.scatter(
                1, self._penalised, torch.where(seen > 0, seen / self._penalty, seen * self._penalty)
            )
        best, token = logits.max(-1, keepdim=True)
        if not self._greedy:
            token = torch.where(self._temperature >= _COLDEST, self._draw(logits - best, draw), token)
        return torch.where(best.isfinite(), token, NO_TOKEN).squeeze(1)

    def _draw(self, logits: Tensor, draw: int) -> Tensor:
        scores = logits / self._temperature.clamp(min=_COLDEST)
        ids = torch.arange(scores.shape[1], device=scores.device).expand_as(scores)
        if self._truncates:
            ranks = ids[:, : self._candidates]
            scores, ids = top_k(scores, ranks.shape[1])
            scores = scores.masked_fill(ranks >= self._top_k, -torch.inf)
            shares = scores.softmax(-1)
            scores = scores.masked_fill((shares.cumsum(-1) - shares >= self._top_p) & (ranks > 0), -torch.inf)
        # Noise belongs to the token, not to its rank, so rounding in the logits seldom changes the winner.
        return ids.gather(1, (scores + _gumbel(self._key + draw * 0x632BE5AB, ids)).argmax(-1, keepdim=True))


def _gumbel(key: Tensor, ids: Tensor) -> Tensor:
    bits = (key + ids * 0x9E3779B9) & _LOW_32
    for shift, multiplier in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        bits = ((bits ^ (bits >> shift)) * multiplier) & _LOW_32
    uniform = (((bits ^ (bits >> 15)) >> 9).float() + 0.5) * 2.0**-23
    return -(-uniform.log()).log()
