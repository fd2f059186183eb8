"""Draws a token from each row of logits.

The noise is a hash of the row's key and the token's id.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from . import native
from .choice import fusable
from .sampling_constants import DRAW_STRIDE, MIN_TEMPERATURE, NO_TOKEN

LOW_32 = 0xFFFFFFFF


@fusable
def draw_tokens(
    logits: Tensor, float_params: Tensor, int_params: Tensor, candidates: int | None, draw: int
) -> Tensor:
    """Samples [rows] tokens from [rows, vocabulary] logits.

    `float_params` is [rows, (temperature, top_p)], and `int_params` is [rows, (top_k, key)].
    Only the `candidates` best tokens can be drawn. That is None if no row leaves any out.
    """
    if native.supports(logits):
        return _draw_in_c(logits, float_params, int_params, candidates, draw)

    # Of equal logits the first must win, which torch's top-k does not promise.
    best, token = logits.max(-1, keepdim=True)
    if candidates != 1:
        temperature, top_p = float_params.split(1, 1)
        row_top_k, key = int_params.split(1, 1)
        scores = (logits.float() - best) / temperature.clamp(min=MIN_TEMPERATURE)
        ids = torch.arange(scores.shape[1], device=scores.device).expand_as(scores)
        if candidates:
            positions = ids[:, :candidates]
            scores, ids = _stable_top_k(scores, positions.shape[1])
            scores = scores.masked_fill(positions >= row_top_k, -torch.inf)
            scores = _apply_top_p(scores, positions, top_p)

        # Noise belongs to the token and not to its place in the order, so rounding in the logits
        # seldom changes the winner.
        noisy = scores + _gumbel(key + draw * DRAW_STRIDE, ids)
        loses = noisy < noisy.amax(-1, keepdim=True)
        drawn = ids.masked_fill(loses, LOW_32).amin(-1, keepdim=True)
        token = torch.where(temperature >= MIN_TEMPERATURE, drawn, token)
    return torch.where(best.isfinite(), token, NO_TOKEN).squeeze(1)


def _draw_in_c(
    logits: Tensor, float_params: Tensor, int_params: Tensor, candidates: int | None, draw: int
) -> Tensor:
    rows, vocabulary = logits.shape
    if logits.stride(1) != 1:
        logits = logits.contiguous()
    tables = (0, 0)
    if candidates != 1:
        if not float_params.shape == int_params.shape == (rows, 2):
            raise ValueError(f"Sampling needs two floats and two integers for each of {rows} rows.")
        float_params = float_params.float().contiguous()
        int_params = int_params.long().contiguous()
        tables = (float_params.data_ptr(), int_params.data_ptr())

    tokens = torch.empty(rows, dtype=torch.int64)
    native.kernels.draw_tokens(
        tokens.data_ptr(),
        logits.data_ptr(),
        logits.stride(0),
        *tables,
        rows,
        vocabulary,
        candidates or 0,
        draw * DRAW_STRIDE & LOW_32,
        logits.dtype is native.BF16,
    )
    return tokens


def _apply_top_p(scores: Tensor, positions: Tensor, top_p: Tensor) -> Tensor:
    """Masks the sorted scores that lie beyond `top_p`. The best one always stays."""
    # The sum runs in order, so the candidates that only other rows need add exact zeros at its end.
    cumulative = scores.exp().cumsum(-1)
    mass_before = F.pad(cumulative[:, :-1], (1, 0))
    beyond = mass_before >= top_p * cumulative[:, -1:]
    return scores.masked_fill(beyond & (positions > 0), -torch.inf)


def _stable_top_k(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns the best scores, which must be at most 0, and their ids.

    Of equal scores the first wins, whatever the count.
    """
    # Floats that are not negative sort as their bits do.
    magnitudes = scores.abs().view(torch.int32).long()
    columns = torch.arange(scores.shape[1], device=scores.device)
    sort_keys = magnitudes << 32 | columns
    ids = sort_keys.topk(count, largest=False).indices
    return scores.gather(1, ids), ids


def hashed_normal(key: Tensor, places: Tensor) -> Tensor:
    """Returns Gaussian noise that is a function of two integers alone.

    So no batch, chunk or device changes the noise.
    """
    uniform = _uniform(key & LOW_32, places)
    return (2 * uniform - 1).erfinv_().mul_(2**0.5)


def _gumbel(key: Tensor, ids: Tensor) -> Tensor:
    return -(-_uniform(key, ids).log()).log()


def _uniform(key: Tensor, ids: Tensor) -> Tensor:
    """Hashes each key and id to a float strictly between 0 and 1."""
    bits = (key + ids * 0x9E3779B9) & LOW_32
    for shift, multiplier in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        bits = ((bits ^ (bits >> shift)) * multiplier) & LOW_32
    top_23_bits = (bits ^ (bits >> 15)) >> 9
    return (top_23_bits.float() + 0.5) * 2.0**-23
