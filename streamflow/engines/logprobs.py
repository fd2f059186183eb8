"""The log-probabilities of a step's sampled ids, and of the likeliest ids, for a whole batch."""

import torch
from torch import Tensor

from ..kernels.rowwise import top_k

_MIN_LOGPROB = -9999  # JSON has no infinity

WithLogprobs = tuple[int, float, list[int], list[float]]
"""A sampled id and its logprob, then the likeliest ids and theirs."""


def logprobs_table(logits: Tensor, ids: Tensor, count: int) -> Tensor:
    """Returns a row for each request, which `read_logprobs` reads once it is on the host."""
    logprobs = logits.float().log_softmax(-1).clamp_(min=_MIN_LOGPROB)
    columns = [logprobs.gather(1, ids[:, None].clamp(min=0))]
    if count:
        values, indices = top_k(logprobs, min(count, logprobs.shape[1]))
        columns += [values, indices.float()]  # which is exact for any vocabulary up to 2**24
    return torch.cat(columns, 1)


def read_logprobs(row: list[float], token: int, count: int) -> WithLogprobs:
    """`count` may be less than the table's."""
    stored = len(row) // 2
    values = row[1 : 1 + stored]
    indices = row[1 + stored :]
    return token, row[0], list(map(int, indices[:count])), values[:count]
