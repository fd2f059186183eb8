"""Fits scales to a weight's inputs, and to its groups of neighbours along the depth."""

import itertools

import torch
from torch import Tensor

GROUP = 32
"""How many four-bit weights share a scale and an offset."""

_MAX_CODE = 15
_CLIPS = (-0.1, 0.3)
"""How many steps beyond the first or the last code a search puts the end of a group's range."""


def rows_at_once(matrix: Tensor) -> int:
    """Returns how many rows to convert together. On a CPU, that many stay in the cache."""
    values = 1 << 18 if matrix.is_cpu else 1 << 24
    return max(values // matrix.shape[-1], 1)


def balance_inputs(matrix: Tensor) -> Tensor:
    """Returns the size of each column of [outputs, depth], with every row counting alike.

    Training gives small weights to inputs that are large. Dividing by these sizes therefore spends
    precision where errors are multiplied most, and it needs no calibration data.
    """
    outputs, depth = matrix.shape
    total = matrix.new_zeros(depth, dtype=torch.float32)
    for rows in matrix.split(rows_at_once(matrix)):
        # A mean of squares would let one huge weight speak for its column.
        sizes = rows.float().abs()
        total += sizes.div_(sizes.mean(1, keepdim=True).clamp(min=1e-30)).sum(0)
    return (total / outputs).clamp(min=1 / 64)


def fit_four_bits(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns codes [rows, depth] in uint8, and scales and offsets [rows, groups] in bfloat16.

    It rounds each group in a few ways, fits a line to each by least squares, and keeps the best.
    """
    # With the groups side by side, a sum over each is a sum of whole vectors.
    groups = rows.reshape(-1, GROUP).T.contiguous()

    def codes_for(scale: Tensor, offset: Tensor) -> Tensor:
        gain = 1 / scale.float().clamp(min=1e-30)
        return (groups - offset.float()).mul_(gain).round_().clamp_(0, _MAX_CODE)

    lowest = groups.amin(0)
    span = groups.amax(0) - lowest
    mean = groups.mean(0)
    best = torch.stack((torch.zeros_like(mean), span / _MAX_CODE, lowest))
    for below, above in itertools.product(_CLIPS, _CLIPS):
        step = span / (_MAX_CODE + below + above)
        codes = codes_for(step, lowest + below * step)
        mean_code = codes.mean(0)
        codes -= mean_code
        covariance = (codes * groups).sum(0)
        scale = covariance / codes.square_().sum(0).clamp(min=1e-30)
        explained = covariance * scale
        line = torch.stack((explained, scale, mean - scale * mean_code))
        best = torch.where(explained > best[0], line, best)

    _, scale, offset = best.bfloat16()
    codes = codes_for(scale, offset).to(torch.uint8).T.reshape(rows.shape)
    return codes, scale.view(len(rows), -1), offset.view(len(rows), -1)
