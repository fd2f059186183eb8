"""Drawing a token from each row of logits, with noise that is a hash of the row's key and the
token's id.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from . import native
from .choice import fusable
from .rowwise import MAX_INSERTED, top_k

NO_TOKEN = -1
"""What is sampled from logits that are not finite."""
COLDEST = 1e-5
"""A lower temperature is greedy."""
DRAW_STRIDE = 0x632BE5AB
LOW_32 = 0xFFFFFFFF


@fusable
def draw_tokens(
    logits: Tensor, shaping: Tensor, counts: Tensor, candidates: int | None, draw: int
) -> Tensor:
    """[rows, vocabulary] -> [rows]. shaping: [rows, (temperature, top_p)]; counts: [rows, (top_k,
    key)].

    Only the `candidates` best tokens can be drawn. It is None if no row leaves any out.
    """
    # Of equal logits the first must win, which torch's top-k does not promise.
    best, token = top_k(logits, 1) if native.takes(logits) else logits.max(-1, keepdim=True)
    if candidates != 1:
        (temperature, top_p) = shaping.split(1, 1)
        (most, key) = counts.split(1, 1)
        scores = (logits.float() - best) / temperature.clamp(min=COLDEST)
        ids = torch.arange(scores.shape[1], device=scores.device).expand_as(scores)
        if candidates:
            ranks = ids[:, :candidates]
            scores, ids = _best_first(scores, ranks.shape[1])
            scores = scores.masked_fill(ranks >= most, -torch.inf)
            # Summed in order, so that the candidates that only other rows need add exact zeros at
            # the end.
            running = scores.exp().cumsum(-1)
            before = F.pad(running[:, :-1], (1, 0))
            scores = scores.masked_fill(
                (before >= top_p * running[:, -1:]) & (ranks > 0), -torch.inf
            )
        # Noise belongs to the token, not to its rank, so rounding in the logits seldom changes the
        # winner.
        noisy = scores + _gumbel(key + draw * DRAW_STRIDE, ids)
        drawn = ids.masked_fill(noisy < noisy.amax(-1, keepdim=True), LOW_32).amin(-1, keepdim=True)
        token = torch.where(temperature >= COLDEST, drawn, token)
    return torch.where(best.isfinite(), token, NO_TOKEN).squeeze(1)


def _best_first(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The top of scores that are at most 0, and their ids.

    Of equal scores the first wins, whatever the count.
    """
    if native.takes(scores) and count <= MAX_INSERTED:
        return top_k(scores, count)
    # Floats that are not negative sort as their bits do.
    depths = scores.abs().view(torch.int32).long()
    places = torch.arange(scores.shape[1], device=scores.device)
    keys = depths << 32 | places
    if native.takes(scores):  # NumPy sorts with vector instructions, many times faster than torch
        least = np.partition(keys.numpy(), count - 1)[:, :count]
        ids = torch.from_numpy(np.sort(least)) & LOW_32
    else:
        ids = keys.topk(count, largest=False).indices
    return scores.gather(1, ids), ids


def hashed_normal(key: Tensor, places: Tensor) -> Tensor:
    """Gaussian noise that is a function of two integers alone, so no batch, chunk or device changes
    it.
    """
    return (2 * _uniform(key & LOW_32, places) - 1).erfinv_().mul_(2**0.5)


def _gumbel(key: Tensor, ids: Tensor) -> Tensor:
    return -(-_uniform(key, ids).log()).log()


def _uniform(key: Tensor, ids: Tensor) -> Tensor:
    bits = (key + ids * 0x9E3779B9) & LOW_32
    for shift, multiplier in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        bits = ((bits ^ (bits >> shift)) * multiplier) & LOW_32
    return (((bits ^ (bits >> 15)) >> 9).float() + 0.5) * 2.0**-23
